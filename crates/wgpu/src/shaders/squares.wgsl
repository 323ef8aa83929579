// Adds squares to an exact sum, which `squares.rs` describes. Integers add up the same in any order.

// The last counts the values that are not finite.
const PLACES = 37u;
const EACH = 64u;
// Neighbouring threads add to different copies of a place.
const COPIES = 32u;

var<workgroup> of_group: array<atomic<u32>, PLACES * COPIES>;

fn run(group: u32) {
    for (var index = thread; index < PLACES * COPIES; index += THREADS) {
        atomicStore(&of_group[index], 0u);
    }
    workgroupBarrier();
    let end = min(args.len, (group + 1u) * THREADS * EACH);
    for (var index = group * THREADS * EACH + thread; index < end; index += THREADS) {
        let bits = values[args.values + index];
        let biased = (bits >> 23u) & 0xffu;
        if biased == 0xffu {
            atomicAdd(&of_group[(PLACES - 1u) * COPIES], 1u);
        }
        let digits = (bits & 0x7fffffu) | (u32(biased != 0u) << 23u);
        let shift = 2u * max(biased, 1u);
        let square = wide_shift_left(wide_product(digits, digits), shift % 16u);
        let at = shift / 16u * COPIES + thread % COPIES;
        atomicAdd(&of_group[at], square.x & 0xffffu);
        atomicAdd(&of_group[at + COPIES], square.x >> 16u);
        atomicAdd(&of_group[at + 2u * COPIES], square.y & 0xffffu);
        atomicAdd(&of_group[at + 3u * COPIES], square.y >> 16u);
    }
    workgroupBarrier();
    if thread < PLACES {
        var total = 0u;
        for (var copy = 0u; copy < COPIES; copy++) {
            total += atomicLoad(&of_group[thread * COPIES + copy]);
        }
        if total != 0u {
            let before = atomicAdd(&sum[args.sum + 2u * thread], total);
            if before + total < before {
                atomicAdd(&sum[args.sum + 2u * thread + 1u], 1u);
            }
        }
    }
}
