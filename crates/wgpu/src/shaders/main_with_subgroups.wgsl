// As main.wgsl, for an adapter with subgroup operations. Their size is the driver's choice.

var<private> own_subgroup: u32;
var<private> subgroups: u32;
var<private> own_lane: u32;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(local_invocation_index) index: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) count: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    thread = index;
    own_subgroup = subgroup;
    subgroups = count;
    own_lane = lane;
    let group = id.y * args.groups_across + id.x;
    if group < args.groups {
        run(group);
    }
}

var<workgroup> folded: array<f32, THREADS>;

fn fold_workgroup(value: f32, takes_largest: bool) -> f32 {
    let of_subgroup = select(subgroupAdd(value), subgroupMax(value), takes_largest);
    workgroupBarrier();
    if own_lane == 0u {
        folded[own_subgroup] = of_subgroup;
    }
    workgroupBarrier();
    var result = folded[0];
    for (var other = 1u; other < subgroups; other++) {
        result = select(result + folded[other], max(result, folded[other]), takes_largest);
    }
    return result;
}
