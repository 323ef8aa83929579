// A kernel for each of ptx.cuh's matrix instructions, run as one warp. Each hands a lane's
// registers on in order, and knows nothing of their layout.

#define KERNEL extern "C" __global__ void __launch_bounds__(32)

KERNEL mma_m16n8k8_f16(float* sums, const u32* a, const u32* b) {
    int lane = threadIdx.x;
    ptx::mma_m16n8k8_f16(((float (*)[4])sums)[lane], a[2 * lane], a[2 * lane + 1], b[lane]);
}

#define MMA_M16N8K16(name)                                                             \
    KERNEL name(float* sums, const u32* a, const u32* b) {                             \
        int lane = threadIdx.x;                                                        \
        ptx::name(((float (*)[4])sums)[lane], ((const u32(*)[4])a)[lane], b[2 * lane], \
                  b[2 * lane + 1]);                                                    \
    }
MMA_M16N8K16(mma_m16n8k16_f16)
MMA_M16N8K16(mma_m16n8k16_bf16)

// Each lane puts its 16 bytes at its own place in shared memory, and names that place.
#define LDMATRIX(name)                                                                 \
    KERNEL name(u32* loaded, const u32* rows, const u32* places) {                     \
        __shared__ alignas(16) u32 tile[32][4];                                        \
        int lane = threadIdx.x;                                                        \
        u32* row = tile[places[lane]];                                                 \
        for (int at = 0; at < 4; ++at) row[at] = rows[4 * lane + at];                  \
        __syncwarp();                                                                  \
        ptx::name(((u32(*)[4])loaded)[lane], row);                                     \
    }
LDMATRIX(ldmatrix_x4)
LDMATRIX(ldmatrix_x4_trans)
