// Kernels that try the stand-ins themselves. Each runs as one block of 64 threads, follows
// ptx.cuh, and is given 256 floats that count from 0.

#define PROBE extern "C" __global__ void __launch_bounds__(64)

struct alignas(16) Four {
    float values[4];
};

// The data, as a 16 x 16 matrix, times the transpose of its first 8 rows.
PROBE product(float* data) {
    __shared__ alignas(16) u16 tile[16][16];
    int lane = threadIdx.x;
    if (lane >= 32) return;
    for (int at = lane; at < 256; at += 32) tile[at / 16][at % 16] = ptx::to_f16(data[at]);
    __syncwarp();
    u32 a[4];
    float sums[4] = {};
    ptx::ldmatrix_x4(a, &tile[lane % 16][lane / 16 * 8]);
    ptx::mma_m16n8k16_f16(sums, a, a[0], a[2]);
    for (int at = 0; at < 4; ++at)
        data[(lane / 4 + at / 2 * 8) * 8 + lane % 4 * 2 + at % 2] = sums[at];
}

PROBE narrowing(u32* words) {
    // Two ties, the largest number and one beyond it, two ties among subnormals, and two others.
    const float values[] = {1 + 0x1p-11f, 1 + 0x3p-11f, 65519,     65520,
                            0x1p-25f,     0x3p-25f,     -0x1p-14f, 0.1f};
    if (threadIdx.x < 8) words[threadIdx.x] = ptx::to_f16(values[threadIdx.x]);
    words[8] = ptx::to_bf16x2(1 + 0x1p-8f, 1 + 0x3p-8f);
    words[9] = ptx::to_bf16x2(-0.1f, 3.4e38f);
}

// Leaves the target of a copy before its wait, two of its numbers after it, and unwritten memory.
PROBE copy(float* data) {
    __shared__ Four landed[64], unwritten[64];
    ptx::cp_async_16(&landed[threadIdx.x], data + 4 * threadIdx.x, 8);
    const float* own = landed[threadIdx.x].values;
    float early = own[1];
    ptx::cp_async_wait_all();
    ((Four*)data)[threadIdx.x] = {early, own[1], own[2], unwritten[threadIdx.x].values[0]};
}

PROBE last_writer(float* data) { data[0] = threadIdx.x; }

PROBE misaligned(float* data) { ((Four*)data)[threadIdx.x % 2 + 4] = *(Four*)(data + 1); }

PROBE reads_beyond_its_allocation(float* data) { data[0] = data[256 + threadIdx.x]; }

PROBE writes_before_its_allocation(float* data) { data[-1] = 0; }

PROBE writes_beyond_shared_memory(float* data) {
    __shared__ float values[64];
    float* volatile flat = values;
    flat[threadIdx.x + 1] = data[0];
}

PROBE parts_at_a_shuffle(float* data) {
    if (threadIdx.x % 2) data[0] = __shfl_xor_sync(0xffffffff, data[1], 1);
    __syncthreads();
}

PROBE parts_at_a_barrier(float*) {
    if (threadIdx.x < 32)
        __syncthreads();
    else
        __syncthreads();
}
