// The entry point, and sums over a workgroup, for an adapter without subgroup operations.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) index: u32) {
    thread = index;
    let group = id.y * args.groups_across + id.x;
    if group < args.groups {
        run(group);
    }
}

var<workgroup> folded: array<f32, THREADS>;

// Every thread gets the sum, or the largest, of all their values.
fn fold_workgroup(value: f32, takes_largest: bool) -> f32 {
    workgroupBarrier();
    folded[thread] = value;
    workgroupBarrier();
    for (var apart = THREADS / 2u; apart > 0u; apart /= 2u) {
        if thread < apart {
            let pair = vec2f(folded[thread], folded[thread + apart]);
            folded[thread] = select(pair.x + pair.y, max(pair.x, pair.y), takes_largest);
        }
        workgroupBarrier();
    }
    return folded[0];
}
