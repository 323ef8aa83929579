// The gradients of a tile's keys and values, from all the heads of queries that they serve.

fn run(group: u32) {
    let tile = tile_of(group, args.key_value_heads);
    let own = own_fours();
    let keys = tile.first + 4u * own.x + FOUR;
    let of_keys = args.heads + tile.head;
    let of_values = of_keys + args.key_value_heads;
    let served = args.heads / args.key_value_heads;
    var key_sums = Sums();
    var value_sums = Sums();
    let reach = within_reach(tile, args.ahead, args.behind);
    for (var head = tile.head * served; head < (tile.head + 1u) * served; head++) {
        for (var first = reach.x; first < reach.y; first += BLOCK) {
            let queries = in_qkv(tile, first, head);
            let output_grads = in_output_grad(tile, first, head);
            var block = block_product(in_qkv(tile, tile.first, of_keys), queries);
            var grads = block_product(in_qkv(tile, tile.first, of_values), output_grads);
            for (var j = 0u; j < 4u; j++) {
                let query = queries_at(tile, head, vec4u(first + 4u * own.y + j));
                let both = propagate(tile, query, keys, block[j], grads[j]);
                block[j] = both[0];
                grads[j] = both[1];
            }
            value_sums = add_weighted(value_sums, block, output_grads, tile.first_element);
            key_sums = add_weighted(key_sums, grads, queries, tile.first_element);
        }
    }
    write_sums(scale_rows(key_sums, vec4f(args.scale)), tile, qkv_width(), of_keys);
    write_sums(value_sums, tile, qkv_width(), of_values);
}
