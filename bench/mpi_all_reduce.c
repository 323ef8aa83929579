/* Open MPI's side of all_reduce.py. For each argument BYTES:REPEATS it prints the median seconds,
 * in place or into a second buffer, whichever is faster. */

#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WARM_GROUPS = 2, TIMED_GROUPS = 5 };

static int ascending(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

/* mpirun takes namespaces for hosts, and would bind every rank to the first core. */
static void bind_to_own_core(int rank) {
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    int own = rank % CPU_COUNT(&cores);
    for (int core = 0; core < CPU_SETSIZE; ++core)
        if (CPU_ISSET(core, &cores) && own-- != 0) CPU_CLR(core, &cores);
    sched_setaffinity(0, sizeof cores, &cores);
}

static double median_seconds(const void *from, float *to, int count, int repeats) {
    double times[WARM_GROUPS + TIMED_GROUPS];
    for (int group = 0; group < WARM_GROUPS + TIMED_GROUPS; ++group) {
        double started = MPI_Wtime();
        for (int repeat = 0; repeat < repeats; ++repeat)
            MPI_Allreduce(from, to, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        times[group] = (MPI_Wtime() - started) / repeats;
    }
    qsort(times + WARM_GROUPS, TIMED_GROUPS, sizeof *times, ascending);
    return times[WARM_GROUPS + TIMED_GROUPS / 2];
}

int main(int argc, char **argv) {
    int rank, bytes, repeats;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    bind_to_own_core(rank);
    for (char **size = argv + 1; *size && sscanf(*size, "%d:%d", &bytes, &repeats) == 2; ++size) {
        float *from = memset(aligned_alloc(64, bytes), 0, bytes);
        float *to = memset(aligned_alloc(64, bytes), 0, bytes);
        double in_place = median_seconds(MPI_IN_PLACE, to, bytes / 4, repeats);
        double apart = median_seconds(from, to, bytes / 4, repeats);
        if (rank == 0) printf("%e\n", in_place < apart ? in_place : apart);
        free(from);
        free(to);
    }
    return MPI_Finalize();
}
