/* Reads the state and the inputs, and writes the output and the state: of the sequence call, and
 * then of the step calls. Every array lies between guards, scratch is misaligned and full of NaNs,
 * and the caller rounds upwards. It needs no C library: one file for each system does the rest.
 */
#include "net.h"

size_t get(void *start, size_t size);
void put(const void *start, size_t size);
int round_upwards(void); /* whether the system can */

#define CHECK(condition) if (!(condition)) return __LINE__

static double arena[(ROOM + NET_SEQUENCE_SCRATCH_BYTES(STEPS) * 2) / 8];
static struct { unsigned char *start; size_t size; } taken[16];
static size_t used, missing;
static int count;

static void spoil(volatile unsigned char *start, size_t size) {
    while (size--) start[size] = 255;
}

static void *take(size_t size, size_t shift) {
    unsigned char *start = (unsigned char *)(arena + used);
    used += size / 8 + 32;
    spoil(start, size + 200);
    taken[count].start = start + 64 + shift, taken[count++].size = size;
    return start + 64 + shift;
}

static void *given(size_t size) {
    void *array = take(size, 0);
    missing += size - get(array, size);
    return array;
}

int main(void) {
    volatile float one = 1, tiny = 1e-30f, small = 1e-10f;
    net_state *first = (net_state *)(FRESH ? take(sizeof *first, 0) : given(sizeof *first));
    net_state *state = (net_state *)take(sizeof *state, 0);
    NUMBER *y = (NUMBER *)take(sizeof *y * KEPT * NET_OUTPUT_SIZE, 0), INPUTS;
    if (FRESH) net_reset(first);
    int upwards = round_upwards();
    for (size_t k = 0; k < sizeof *state; k++) ((volatile char *)state)[k] = ((char *)first)[k];
    net_sequence(state, take(NET_SEQUENCE_SCRATCH_BYTES(STEPS), 1), ARGUMENTS(0), y, STEPS);
    put(y, sizeof *y * KEPT * NET_OUTPUT_SIZE);
    put(state, sizeof *state);
#ifdef NET_STEP_SCRATCH_BYTES
    CHECK(NET_STEP_SCRATCH_BYTES <= NET_SEQUENCE_SCRATCH_BYTES(1));
    unsigned char *scratch = (unsigned char *)take(NET_STEP_SCRATCH_BYTES, 1);
    y = (NUMBER *)take(sizeof *y * NET_OUTPUT_SIZE, 0);
    for (int t = 0; t < STEPS; t++) {
        spoil(scratch, NET_STEP_SCRATCH_BYTES);
        net_step(first, scratch, ARGUMENTS(t), y);
        if (t >= STEPS - KEPT) put(y, sizeof *y * NET_OUTPUT_SIZE);
    }
    put(first, sizeof *first);
#endif
    CHECK(!missing && used * 8 <= sizeof arena);
    CHECK((one + tiny > one) == upwards && tiny * small != 0);
    while (count--)
        for (int k = 0; k < 64; k++)
            CHECK((taken[count].start[-1 - k] & taken[count].start[taken[count].size + k]) == 255);
    return 0;
}
