// The forward pass, with a running softmax as in FlashAttention.

// Stands for minus infinity, which a driver may assume never to occur.
const LOWEST = -1e30;

fn element(source: u32, index: u32) -> f32 {
    return f32(qkv[index]);
}

// Over the 16 threads that share four rows.
fn fold_rows(values: vec4f, takes_largest: bool) -> vec4f {
    workgroupBarrier();
    panels[thread] = values;
    workgroupBarrier();
    let first = 16u * own_fours().x;
    var folded_rows = panels[first];
    for (var other = 1u; other < 16u; other++) {
        let next = panels[first + other];
        folded_rows = select(folded_rows + next, max(folded_rows, next), takes_largest);
    }
    return folded_rows;
}

fn run(group: u32) {
    let tile = tile_of(group, args.heads);
    let own = own_fours();
    let queries = tile.first + 4u * own.x + FOUR;
    var low = vec4u();
    var high = vec4u();
    for (var i = 0u; i < 4u; i++) {
        let mask = row_mask(tile.start + min(queries[i], tile.length - 1u), tile.head);
        low[i] = mask.x;
        high[i] = mask.y;
    }
    let of_keys = key_head(tile.head);
    var largest = vec4f(LOWEST);
    var total = vec4f();
    var sums = Sums();
    let reach = within_reach(tile, args.behind, args.ahead);
    for (var first = reach.x; first < reach.y; first += BLOCK) {
        var block = block_product(in_qkv(tile, tile.first, tile.head), in_qkv(tile, first, of_keys));
        var own_largest = largest;
        for (var j = 0u; j < 4u; j++) {
            let keys = vec4u(first + 4u * own.y + j);
            let scores = scores_of(block[j], tile.head, queries, keys);
            block[j] = select(vec4f(LOWEST), scores, is_visible(tile, queries, keys));
            own_largest = max(own_largest, block[j]);
        }
        let new_largest = fold_rows(own_largest, true);
        let shrinkage = exp(largest - new_largest);
        largest = new_largest;
        total *= shrinkage;
        for (var j = 0u; j < 4u; j++) {
            let keys = vec4u(first + 4u * own.y + j);
            let powers = select(vec4f(), exp(block[j] - largest), is_visible(tile, queries, keys));
            total += powers;
            block[j] = powers * mask_factors(low, high, keys);
        }
        let values = in_qkv(tile, first, of_keys + args.key_value_heads);
        sums = add_weighted(scale_rows(sums, shrinkage), block, values, tile.first_element);
    }
    total = fold_rows(total, false);
    write_sums(scale_rows(sums, 1.0 / total), tile, args.heads * args.head_size, tile.head);
    if own.y < 4u && tile.first_element == 0u && queries[own.y] < tile.length {
        let at = args.log_sum_exp + tile.head * args.rows + tile.start + queries[own.y];
        log_sum_exp[at] = largest[own.y] + log(total[own.y]);
    }
}
