// The inner part of a tiled product. 16 × 16 threads each keep 4 × 4 sums of a 64 × 64 block, and
// its operands pass through workgroup memory in panels. The kernel defines `PANELS`, and `element`
// to read an operand's buffer.

const BLOCK = 64u;
// A panel holds 64 lines, which are rows of the left operand or columns of the right, to this depth.
const DEPTH = 16u;
// Its lines lie in fours, and one more four keeps its depths in different banks.
const PITCH = 17u;
const PANEL = DEPTH * PITCH;
const FOUR = vec4u(0u, 1u, 2u, 3u);

var<workgroup> panels: array<vec4f, PANELS * PANEL>;

struct Operand {
    source: u32,
    start: u32,
    line_stride: u32,
    depth_stride: u32,
    lines: u32,
    depth: u32,
}

// Which four rows and which four columns of a block are this thread's.
fn own_fours() -> vec2u {
    return vec2u(thread / 16u, thread % 16u);
}

// The four lines and the depth that it moves. Neighbouring threads read neighbouring elements.
fn moved_part(operand: Operand) -> vec2u {
    return select(own_fours().yx, own_fours(), operand.depth_stride == 1u);
}

// Beyond the depth there are zeros. Beyond the lines the last is repeated, for sums that go unused.
fn fetch(operand: Operand, first_line: u32, first_depth: u32) -> vec4f {
    let part = moved_part(operand);
    let depth = first_depth + part.y;
    let lines = min(first_line + 4u * part.x + FOUR, vec4u(operand.lines - 1u));
    let at = operand.start + min(depth, operand.depth - 1u) * operand.depth_stride
        + lines * operand.line_stride;
    let source = operand.source;
    let values = vec4f(
        element(source, at.x), element(source, at.y), element(source, at.z), element(source, at.w),
    );
    return select(vec4f(), values, depth < operand.depth);
}

fn stage(panel: u32, operand: Operand, values: vec4f) {
    let part = moved_part(operand);
    panels[panel * PANEL + part.y * PITCH + part.x] = values;
}

fn staged(panel: u32, depth: u32, four: u32) -> vec4f {
    return panels[panel * PANEL + depth * PITCH + four];
}

// `sums[column][row]`
fn accumulate(sums: mat4x4f, rows: vec4f, columns: vec4f) -> mat4x4f {
    return mat4x4f(
        fma(rows, columns.xxxx, sums[0]),
        fma(rows, columns.yyyy, sums[1]),
        fma(rows, columns.zzzz, sums[2]),
        fma(rows, columns.wwww, sums[3]),
    );
}
