// The gradient of a tile's queries, and its share of the position bias's.

const DIAGONALS = 2u * BLOCK - 1u;

var<workgroup> diagonals: array<f32, DIAGONALS>;

// The sum of those `weights` whose bucket has this thread's number.
fn bucket_sum(first_query: u32, first_key: u32) -> f32 {
    if thread < DIAGONALS {
        var sum = 0.0;
        for (var row = 0u; row < BLOCK; row++) {
            let column = row + thread - (BLOCK - 1u);
            if column < BLOCK {
                sum += weights[column * PITCH + row / 4u][row % 4u];
            }
        }
        diagonals[thread] = sum;
    }
    workgroupBarrier();
    var sum = 0.0;
    if thread < args.bucket_count {
        for (var diagonal = 0u; diagonal < DIAGONALS; diagonal++) {
            if bucket_of(first_query + BLOCK - 1u, first_key + diagonal) == thread {
                sum += diagonals[diagonal];
            }
        }
    }
    return sum;
}

fn run(group: u32) {
    let tile = tile_of(group, args.heads);
    let own = own_fours();
    let queries = queries_at(tile, tile.head, tile.first + 4u * own.x + FOUR);
    let of_keys = key_head(tile.head);
    let sums_buckets = args.bias_sums != ABSENT && tile.first_element == 0u;
    var of_bucket = 0.0;
    var sums = Sums();
    let reach = within_reach(tile, args.behind, args.ahead);
    for (var first = reach.x; first < reach.y; first += BLOCK) {
        let keys = in_qkv(tile, first, of_keys);
        var products = block_product(in_qkv(tile, tile.first, tile.head), keys);
        let values = in_qkv(tile, first, of_keys + args.key_value_heads);
        var grads = block_product(in_output_grad(tile, tile.first, tile.head), values);
        for (var j = 0u; j < 4u; j++) {
            grads[j] = propagate(tile, queries, vec4u(first + 4u * own.y + j), products[j], grads[j])[1];
        }
        sums = add_weighted(sums, grads, keys, tile.first_element);
        if sums_buckets {
            of_bucket += bucket_sum(tile.first, first);
        }
    }
    write_sums(scale_rows(sums, vec4f(args.scale)), tile, qkv_width(), tile.head);
    if sums_buckets && thread < args.bucket_count {
        let index = group / ((args.head_size + SUMMED - 1u) / SUMMED) / args.heads;
        bias_sums[args.bias_sums + (index * args.bucket_count + thread) * args.heads + tile.head] = of_bucket;
    }
}
