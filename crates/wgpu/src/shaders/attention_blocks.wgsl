// What attention's three tiled kernels share. A workgroup owns 64 rows of one head, and meets the
// other side in blocks of 64, whose scores exist only in registers and workgroup memory. It sums 64
// elements of the head, or 128 if it is `LARGE`; a wider head takes several workgroups.

const PANELS = 2u;
const SUMMED = select(1u, 2u, LARGE) * BLOCK;
// The sources of `element`.
const QKV = 0u;
const OUTPUT_GRAD = 1u;

// A block, by columns.
var<workgroup> weights: array<vec4f, BLOCK * PITCH>;

struct Tile {
    // The first row of its sequence, and that sequence's length.
    start: u32,
    length: u32,
    // Its own first row within the sequence.
    first: u32,
    head: u32,
    first_element: u32,
}

struct Sums {
    near: mat4x4f,
    far: mat4x4f,
}

fn tile_of(group: u32, heads: u32) -> Tile {
    let parts = (args.head_size + SUMMED - 1u) / SUMMED;
    let at = args.tiles + 3u * (group / parts / heads);
    return Tile(tiles[at], tiles[at + 1u], tiles[at + 2u], group / parts % heads, group % parts * SUMMED);
}

fn qkv_width() -> u32 {
    return (args.heads + 2u * args.key_value_heads) * args.head_size;
}

// The heads of queries, keys and values are counted on.
fn key_head(query_head: u32) -> u32 {
    return args.heads + query_head / (args.heads / args.key_value_heads);
}

fn head_of(source: u32, start: u32, width: u32, tile: Tile, first: u32, head: u32) -> Operand {
    let at = start + (tile.start + first) * width + head * args.head_size;
    return Operand(source, at, width, 1u, tile.length - first, args.head_size);
}

// A head of the sequence's rows from `first` on.
fn in_qkv(tile: Tile, first: u32, head: u32) -> Operand {
    return head_of(QKV, args.qkv, qkv_width(), tile, first, head);
}

// The first and the end of the rows that are at most so far before and after the tile's.
fn within_reach(tile: Tile, before: u32, after: u32) -> vec2u {
    return vec2u(tile.first - min(tile.first, before), min(tile.length, tile.first + BLOCK + after));
}

fn is_visible(tile: Tile, queries: vec4u, keys: vec4u) -> vec4<bool> {
    let exist = max(queries, keys) < vec4u(tile.length);
    return exist & (keys + args.behind >= queries) & (keys <= queries + args.ahead);
}

fn bucket_of(query: u32, key: u32) -> u32 {
    let shifted = key + args.bias_reach;
    return buckets[args.buckets + min(shifted - min(shifted, query), 2u * args.bias_reach)];
}

fn scores_of(products: vec4f, head: u32, queries: vec4u, keys: vec4u) -> vec4f {
    var scores = products * args.scale;
    if args.bias_table != ABSENT {
        for (var i = 0u; i < 4u; i++) {
            scores[i] += bias_table[args.bias_table + bucket_of(queries[i], keys[i]) * args.heads + head];
        }
    }
    return scores;
}

// This thread's part of `rows · columnsᵀ`.
fn block_product(rows: Operand, columns: Operand) -> mat4x4f {
    let own = own_fours();
    var sums = mat4x4f();
    for (var done = 0u; done < args.head_size; done += DEPTH) {
        let of_rows = fetch(rows, 0u, done);
        let of_columns = fetch(columns, 0u, done);
        workgroupBarrier();
        stage(0u, rows, of_rows);
        stage(1u, columns, of_columns);
        workgroupBarrier();
        for (var depth = 0u; depth < DEPTH; depth++) {
            sums = accumulate(sums, staged(0u, depth, own.x), staged(1u, depth, own.y));
        }
    }
    return sums;
}

// Adds `block · rows`. The block stays in `weights`.
fn add_weighted(so_far: Sums, block: mat4x4f, rows: Operand, first_element: u32) -> Sums {
    let own = own_fours();
    workgroupBarrier();
    let at = (4u * own.y + FOUR) * PITCH + own.x;
    weights[at.x] = block[0];
    weights[at.y] = block[1];
    weights[at.z] = block[2];
    weights[at.w] = block[3];
    let turned = Operand(rows.source, rows.start, 1u, rows.line_stride, rows.depth, rows.lines);
    var sums = so_far;
    for (var done = 0u; done < min(BLOCK, rows.lines); done += DEPTH) {
        stage(0u, turned, fetch(turned, first_element, done));
        if LARGE {
            stage(1u, turned, fetch(turned, first_element + BLOCK, done));
        }
        workgroupBarrier();
        for (var depth = 0u; depth < DEPTH; depth++) {
            let factors = weights[(done + depth) * PITCH + own.x];
            sums.near = accumulate(sums.near, factors, staged(0u, depth, own.y));
            if LARGE {
                sums.far = accumulate(sums.far, factors, staged(1u, depth, own.y));
            }
        }
        workgroupBarrier();
    }
    return sums;
}

fn scale_block(block: mat4x4f, factors: vec4f) -> mat4x4f {
    return mat4x4f(block[0] * factors, block[1] * factors, block[2] * factors, block[3] * factors);
}

fn scale_rows(sums: Sums, factors: vec4f) -> Sums {
    return Sums(scale_block(sums.near, factors), scale_block(sums.far, factors));
}

// Into a head of `result`, whose rows have `width` elements.
fn write_sums(sums: Sums, tile: Tile, width: u32, head: u32) {
    var blocks = array(sums.near, sums.far);
    for (var index = 0u; index < SUMMED / 4u; index++) {
        let within = vec2u(index / 4u, index) % 4u;
        let corner = vec2u(tile.first, tile.first_element + index / 16u * BLOCK);
        let place = corner + 4u * own_fours() + within;
        if place.x < tile.length && place.y < args.head_size {
            let at = args.result + (tile.start + place.x) * width + head * args.head_size + place.y;
            result[at] = to_value(blocks[index / 16u][within.y][within.x]);
        }
    }
}
