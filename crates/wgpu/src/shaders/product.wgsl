// A matrix product with its epilogue. A workgroup computes one block, or 2 × 2 if it is `LARGE`.

const SIDE = select(1u, 2u, LARGE);
const PANELS = 2u * SIDE;

fn element(source: u32, index: u32) -> f32 {
    if source == 0u {
        return f32(left[index]);
    }
    return f32(right[index]);
}

struct Fetched {
    rows: vec4f,
    columns: vec4f,
    far_rows: vec4f,
    far_columns: vec4f,
}

fn fetch_all(a: Operand, b: Operand, corner: vec2u, depth: u32) -> Fetched {
    var next = Fetched(fetch(a, corner.x, depth), fetch(b, corner.y, depth), vec4f(), vec4f());
    if LARGE {
        next.far_rows = fetch(a, corner.x + BLOCK, depth);
        next.far_columns = fetch(b, corner.y + BLOCK, depth);
    }
    return next;
}

fn run(group: u32) {
    let across = (args.columns + SIDE * BLOCK - 1u) / (SIDE * BLOCK);
    let corner = vec2u(group / across, group % across) * SIDE * BLOCK;
    let a = Operand(0u, args.left, args.strides.x, args.strides.y, args.rows, args.depth);
    let b = Operand(1u, args.right, args.strides.w, args.strides.z, args.columns, args.depth);
    let own = own_fours();
    var upper_left = mat4x4f();
    var upper_right = mat4x4f();
    var lower_left = mat4x4f();
    var lower_right = mat4x4f();
    var next = fetch_all(a, b, corner, 0u);
    for (var done = 0u; done < args.depth; done += DEPTH) {
        stage(0u, a, next.rows);
        stage(SIDE, b, next.columns);
        if LARGE {
            stage(SIDE - 1u, a, next.far_rows);
            stage(PANELS - 1u, b, next.far_columns);
        }
        workgroupBarrier();
        // These loads are under way while the panels are multiplied.
        next = fetch_all(a, b, corner, done + DEPTH);
        for (var depth = 0u; depth < DEPTH; depth++) {
            let rows = staged(0u, depth, own.x);
            let columns = staged(SIDE, depth, own.y);
            upper_left = accumulate(upper_left, rows, columns);
            if LARGE {
                let far_rows = staged(SIDE - 1u, depth, own.x);
                let far_columns = staged(PANELS - 1u, depth, own.y);
                upper_right = accumulate(upper_right, rows, far_columns);
                lower_left = accumulate(lower_left, far_rows, columns);
                lower_right = accumulate(lower_right, far_rows, far_columns);
            }
        }
        workgroupBarrier();
    }
    // Only this copy is indexed by a variable, so the sums above stay in registers.
    var sums = array(upper_left, upper_right, lower_left, lower_right);
    for (var index = 0u; index < 16u * SIDE * SIDE; index++) {
        let block = index / 16u;
        let within = vec2u(index / 4u, index) % 4u;
        let place = corner + BLOCK * vec2u(block / 2u, block % 2u) + 4u * own + within;
        if place.x < args.rows && place.y < args.columns {
            finish(place, sums[block][within.y][within.x]);
        }
    }
}

fn finish(place: vec2u, sum: f32) {
    let at = place.x * args.output_stride + place.y;
    var value = sum;
    if args.adds != 0u {
        value += f32(output[args.output + at]);
    }
    if args.bias != ABSENT {
        value += f32(bias[args.bias + place.y]);
    }
    if args.argument != ABSENT {
        var x = value;
        if args.takes_slope != 0u {
            x = f32(argument[args.argument + at]);
        } else {
            argument[args.argument + at] = to_value(value);
        }
        let activated = activate(args.activation, x);
        value = select(activated.x, value * activated.y, args.takes_slope != 0u);
    }
    output[args.output + at] = to_either(value);
}
