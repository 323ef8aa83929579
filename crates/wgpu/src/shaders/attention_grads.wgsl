// What the two kernels of the backward pass share. Each computes the probabilities again, so that
// neither has to add to rows that another workgroup owns.

fn element(source: u32, index: u32) -> f32 {
    if source == QKV {
        return f32(qkv[index]);
    }
    return f32(output_grad[index]);
}

fn in_output_grad(tile: Tile, first: u32, head: u32) -> Operand {
    return head_of(OUTPUT_GRAD, args.output_grad, args.heads * args.head_size, tile, first, head);
}

fn statistic(tile: Tile, head: u32, queries: vec4u, word: u32) -> vec4u {
    let rows = tile.start + min(queries, vec4u(tile.length - 1u));
    let at = args.statistics + 4u * (head * args.rows + rows) + word;
    return vec4u(statistics[at.x], statistics[at.y], statistics[at.z], statistics[at.w]);
}

struct Queries {
    head: u32,
    rows: vec4u,
    log_sum_exp: vec4f,
    mean_grad: vec4f,
    low: vec4u,
    high: vec4u,
}

fn queries_at(tile: Tile, head: u32, rows: vec4u) -> Queries {
    return Queries(
        head,
        rows,
        bitcast<vec4f>(statistic(tile, head, rows, 0u)),
        bitcast<vec4f>(statistic(tile, head, rows, 1u)),
        statistic(tile, head, rows, 2u),
        statistic(tile, head, rows, 3u),
    );
}

// The probabilities after dropout, and the gradients of the scores.
fn propagate(tile: Tile, queries: Queries, keys: vec4u, products: vec4f, grads: vec4f) -> mat2x4f {
    let powers = exp(scores_of(products, queries.head, queries.rows, keys) - queries.log_sum_exp);
    let probabilities = select(vec4f(), powers, is_visible(tile, queries.rows, keys));
    let factors = mask_factors(queries.low, queries.high, keys);
    return mat2x4f(probabilities * factors, probabilities * (factors * grads - queries.mean_grad));
}
