// For a kernel that is given the rows' `origins`.

fn row_mask(row: u32, head: u32) -> vec2u {
    if args.origins == ABSENT {
        return vec2u();
    }
    let slot = origins[args.origins + 2u * row];
    let position = origins[args.origins + 2u * row + 1u];
    return derive(derive(args.masks.xy, vec2u(slot, 0u)), vec2u(position, head));
}
