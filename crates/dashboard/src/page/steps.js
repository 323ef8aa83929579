// A run's steps, in spans as fine as the range in view allows. A span has the `step`, `tokens` and
// `seconds` that the job had reached at its end, and [mean, least, greatest] of each quantity.

// As in steps/mod.rs.
const FANOUT = 8;
const TILE_SPANS = 2048;
const MOST_TILES_KEPT = 24;
const LAST_TILES_KEPT = 4;
const ORIGIN = { step: 0, tokens: 0, seconds: 0 };

function spansOf(tile) {
  let { step, tokens, microseconds } = tile.start;
  return tile.steps.map((steps, index) => {
    const values = (columns) => columns.map((column) => column[index]);
    const [added, took] = [tile.tokens[index], tile.microseconds[index]];
    [step, tokens, microseconds] = [step + steps, tokens + added, microseconds + took];
    return {
      first: tile.loss.length === 1 ? step : step - steps + 1,
      step,
      tokens,
      seconds: microseconds / 1e6,
      time: tile.clock[index] + microseconds / 1e6,
      skipped: tile.skipped[index],
      loss: values(tile.loss),
      learning_rate: values(tile.learning_rate),
      grad_norm: values(tile.grad_norm),
      // By the wall clock, so a pause shows as a dip. One microsecond stands for a time not known.
      throughput: [took > 1 ? (added / took) * 1e6 : null],
    };
  });
}

// The index of the first item whose `key` is at least `value`.
function bisect(items, key, value) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (items[middle][key] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Those in the range, and a neighbour on each side.
function indicesIn(items, key, [from, to]) {
  return [Math.max(0, bisect(items, key, from) - 1), Math.min(items.length, bisect(items, key, to) + 1)];
}

async function unpackTile(run, level, index) {
  const bytes = Uint8Array.from(atob(byId(`tile-${run}-${level}-${index}`).textContent), (it) => it.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

class Steps {
  #tiles = new Map();
  #load;
  #summary;
  overview = [];
  // Those of the range that was last asked for.
  inView = [];

  constructor(load) {
    this.#load = load;
  }

  update({ steps, overview }) {
    if (steps.revision !== this.#summary?.revision) this.#tiles.clear();
    this.#summary = steps;
    this.overview = spansOf(overview);
  }

  #tile(level, index) {
    const { revision, count } = this.#summary;
    // The last tile of a level grows with the job.
    const key = [level, index, Math.min(count, (index + 1) * TILE_SPANS * FANOUT ** level)].join();
    const tile = this.#tiles.get(key) ?? this.#load(revision, level, index).then(spansOf);
    this.#tiles.delete(key);
    this.#tiles.set(key, tile);
    tile.catch(() => this.#tiles.delete(key));
    if (this.#tiles.size > MOST_TILES_KEPT) this.#tiles.delete(this.#tiles.keys().next().value);
    return tile;
  }

  // For a server that is about to go.
  keepLastTiles() {
    const { top_level, count } = this.#summary;
    for (let level = top_level - 1; level >= 0; level--) {
      const tiles = Math.ceil(count / (TILE_SPANS * FANOUT ** level));
      for (let index = Math.max(0, tiles - LAST_TILES_KEPT); index < tiles; index++) this.#tile(level, index);
    }
  }

  end(axis) {
    return this.overview.at(-1)?.[axis] ?? 0;
  }

  // If a tile cannot be had, as after the job's end, the coarser spans stand.
  async within(axis, range) {
    let [spans, offset] = [this.overview, 0];
    for (let level = this.#summary.top_level; ; level--) {
      const [from, to] = indicesIn(spans, axis, range);
      if (level === 0 || (to - from) * FANOUT > TILE_SPANS) return spans.slice(from, to);
      const [first, last] = [from, to - 1].map((index) => Math.floor(((offset + index) * FANOUT) / TILE_SPANS));
      const tiles = await Promise.all([...new Set([first, last])].map((index) => this.#tile(level - 1, index))).catch(
        () => null,
      );
      if (!tiles?.every((tile) => tile.length > 0)) return spans.slice(from, to);
      [spans, offset] = [tiles.flat(), first * TILE_SPANS];
    }
  }

  // From one axis to another. It is exact where single steps are in view.
  convert(value, from, to) {
    if (from === to) return value;
    const isInView = this.inView[0]?.[from] <= value && value <= this.inView.at(-1)[from];
    const spans = isInView ? this.inView : this.overview;
    const index = bisect(spans, from, value);
    const [before, after] = [spans[index - 1] ?? ORIGIN, spans[index]];
    if (!after) return before[to];
    return after[to] - ((after[to] - before[to]) * (after[from] - value)) / (after[from] - before[from] || 1);
  }
}
