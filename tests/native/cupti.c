/* Stands in for libcupti and libcuda. The offsets are those of CUPTI 13's kernel and copy records. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#define RECORD 216
#define PUT(type, record, at, value) (*(type *)((record) + (at)) = (value))

static void (*requested)(uint8_t **, size_t *, size_t *);
static void (*completed)(void *, uint32_t, uint8_t *, size_t, size_t);
static void (*subscriber)(void *, int, int, const int *);
static char name[] = "_Z4gemmPfi";
int enabled, attached, version = 130001;

int cuptiGetVersion(int *given) { *given = version; return 0; }

int cuptiSubscribe(void **handle, void *callback, void *user) {
    if (subscriber) return 39;
    *handle = subscriber = callback;
    return 0;
}

int cuptiEnableCallback(int on, void *handle, int domain, int function) {
    return !(on && handle == subscriber && domain == 1 && function == 2);
}

int cuptiFinalize(void) {
    attached = name[0] = 0;
    subscriber = NULL;
    return 0;
}

int cuCtxSynchronize(void) { return 0; }

int cuDriverGetVersion(int *given) {
    for (int site = 0; site < 2 && subscriber; site++) subscriber(NULL, 1, 2, &site);
    return 0;
}

int cuptiActivityRegisterCallbacks(void *request, void *complete) {
    requested = request;
    completed = complete;
    attached = 1;
    name[0] = '_';
    return 0;
}

int cuptiActivityEnable(int kind) { enabled |= 1 << kind; return 0; }

int cuptiActivityDisable(int kind) { enabled &= ~(1 << kind); return 0; }

int cuptiGetTimestamp(uint64_t *stamp) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    *stamp = now.tv_sec * 1000000000ull + now.tv_nsec;
    return 0;
}

/* A kernel of 5 us, a copy of 2 us, and a kernel that has not finished. */
int cuptiActivityFlushAll(uint32_t forced) {
    uint8_t *buffer;
    size_t size, most;
    uint64_t now;
    cuptiGetTimestamp(&now);
    requested(&buffer, &size, &most);
    memset(buffer, 0, 3 * RECORD);
    PUT(uint32_t, buffer, 0, 10);
    PUT(uint64_t, buffer, 16, now - 5000);
    PUT(uint64_t, buffer, 24, now);
    PUT(uint32_t, buffer, 40, 1);
    PUT(uint32_t, buffer, 48, 7);
    PUT(uint32_t, buffer, 92, 42);
    PUT(const char *, buffer, 104, name);
    PUT(uint32_t, buffer + RECORD, 0, 1);
    PUT(uint8_t, buffer + RECORD, 4, 2);
    PUT(uint64_t, buffer + RECORD, 8, 4096);
    PUT(uint64_t, buffer + RECORD, 16, now - 2000);
    PUT(uint64_t, buffer + RECORD, 24, now);
    PUT(uint32_t, buffer + RECORD, 32, 1);
    PUT(uint32_t, buffer + RECORD, 40, 8);
    PUT(uint32_t, buffer + RECORD, 44, 43);
    PUT(uint32_t, buffer + 2 * RECORD, 0, 10);
    completed(NULL, 0, buffer, size, 3 * RECORD);
    return 0;
}

int cuptiActivityGetNextRecord(uint8_t *buffer, size_t valid, uint8_t **record) {
    *record = *record ? *record + RECORD : buffer;
    return *record < buffer + valid ? 0 : 12;
}
