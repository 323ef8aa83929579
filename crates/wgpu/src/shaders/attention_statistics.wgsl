// Gathers what the backward pass needs of each head of each query: its log-sum-exp, the weighted
// mean of its probabilities' gradients, and the two words of its mask.

fn run(group: u32) {
    let index = group * THREADS + thread;
    let row = index / args.heads;
    let head = index % args.heads;
    if row >= args.rows {
        return;
    }
    var mean_grad = 0.0;
    for (var at = index * args.head_size; at < (index + 1u) * args.head_size; at++) {
        mean_grad += f32(output[args.output + at]) * f32(output_grad[args.output_grad + at]);
    }
    let mask = row_mask(row, head);
    let query = head * args.rows + row;
    let at = args.statistics + 4u * query;
    statistics[at] = bitcast<u32>(log_sum_exp[args.log_sum_exp + query]);
    statistics[at + 1u] = bitcast<u32>(mean_grad);
    statistics[at + 2u] = mask.x;
    statistics[at + 3u] = mask.y;
}
