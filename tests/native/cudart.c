/* Stands in for libcudart and libcuda, so that uprobes have something to sit on. */
#include <unistd.h>

int cuLaunchKernel(int micros) { return usleep(micros); }

int cudaLaunchKernel(int micros) { return cuLaunchKernel(micros) + 1; }

int cudaStreamSynchronize(long turns) {
    for (volatile long turn = 0; turn < turns; turn++) {}
    return 0;
}
