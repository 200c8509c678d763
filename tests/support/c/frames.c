/* Runs an exported whole model, "net", on the frames in its input, and puts out all their results.
 * The test defines FRAMES, ARRAYS (declarations), GET and PUT (of each array), and ARGUMENTS. */
#include <stddef.h>

#include "net.h"

size_t get(void *start, size_t size);
void put(const void *start, size_t size);

static net_state state;
static char scratch[1 + NET_STEP_SCRATCH_BYTES + 1];
ARRAYS

int main(void) {
    for (size_t k = 0; k < sizeof scratch; k++)
        ((volatile char *)scratch)[k] = (char)0xFF; /* NaN */
    for (size_t k = 0; k < sizeof state; k++)
        ((volatile char *)&state)[k] = (char)0xFF;
    net_reset(&state);
    for (int t = 0; t < FRAMES; t++) {
        GET;
        int32_t status = net_step(&state, scratch + 1, ARGUMENTS);
        put(&status, sizeof status);
        PUT;
    }
    return scratch[0] != (char)0xFF || scratch[sizeof scratch - 1] != (char)0xFF;
}
