// A workgroup takes a row of logits. It writes the row's two terms of the totals, and in training
// overwrites the logits with their gradient. A label beyond the classes gives a loss of NaN.

fn run(row: u32) {
    let start = args.logits + row * args.classes;
    let label = labels[args.labels + row];
    let of_label = f32(logits[start + min(label, args.classes - 1u)]);
    var largest = of_label;
    var rivals = 0.0;
    for (var index = thread; index < args.classes; index += THREADS) {
        let logit = f32(logits[start + index]);
        largest = max(largest, logit);
        rivals += f32(logit > of_label || (logit == of_label && index < label));
    }
    largest = fold_workgroup(largest, true);
    rivals = fold_workgroup(rivals, false);
    var powers = 0.0;
    for (var index = thread; index < args.classes; index += THREADS) {
        powers += exp(f32(logits[start + index]) - largest);
    }
    let excess = log(fold_workgroup(powers, false));
    let weight = row_weights[args.row_weights + row];
    if thread == 0u {
        let loss = weight * (largest - of_label + excess);
        terms[args.terms + 2u * row] = select(not_a_number(), loss, label < args.classes);
        terms[args.terms + 2u * row + 1u] = select(0.0, weight, rivals == 0.0);
    }
    if args.is_training == 0u {
        return;
    }
    let growth = 1.0 + 2.0 * args.z_loss * (largest + excess);
    for (var index = thread; index < args.classes; index += THREADS) {
        let pull = exp(f32(logits[start + index]) - largest - excess) * growth;
        logits[start + index] = to_value(args.scale * weight * (pull - f32(index == label)));
    }
}
