/* Stands in for the driver's events. There is no way to wait for one. A stream's handle is the
   nanoseconds by which it runs behind the host. */
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

int made;
/* If set, the time stands still at this. */
int64_t set_ns;

static int64_t now(void) {
    if (set_ns) return set_ns;
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ll + time.tv_nsec;
}

int cuCtxGetCurrent(void **context) { return 0; }

int cuCtxSetCurrent(void *context) { return 0; }

int cuThreadExchangeStreamCaptureMode(int *mode) { return 0; }

int cuStreamCreate(void **stream, unsigned flags) { return 0; }

int cuEventCreate(int64_t **event, unsigned flags) {
    made++;
    return !(*event = malloc(sizeof **event));
}

int cuEventRecord(int64_t *event, int64_t stream) {
    *event = now() + stream;
    return 0;
}

int cuEventQuery(int64_t *event) { return now() < *event ? 600 : 0; }

int cuEventElapsedTime(float *ms, int64_t *start, int64_t *end) {
    *ms = (*end - *start) / 1e6;
    return cuEventQuery(start) | cuEventQuery(end);
}
