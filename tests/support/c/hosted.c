/* The harness's system, where there is a C library. It reads and writes files in its folder. */
#include <fenv.h>
#include <stdio.h>

size_t get(void *start, size_t size) {
    static FILE *file;
    return fread(start, 1, size, file = file ? file : fopen("input", "rb"));
}

void put(const void *start, size_t size) {
    static FILE *file;
    fwrite(start, 1, size, file = file ? file : fopen("output", "wb"));
}

int round_upwards(void) { return !fesetround(FE_UPWARD); }
