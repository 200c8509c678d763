/* When someone speaks in a WAV file, by Silero VAD as one C function.
 * voice_activity.py makes vad.o and vad.h, and says how to build this.
 *
 *   ./voice_activity speech.wav [--chances]
 */
#include <stdio.h>
#include <string.h>

#include "vad.h"

enum { RATE = 16000, FRAME = 512, CONTEXT = VAD_IN_INPUT_SIZE - FRAME, PAUSE = 4 };
static const float STARTS = 0.5f, ENDS = 0.35f;

static vad_state state;
static char scratch[VAD_STEP_SCRATCH_BYTES];

static uint32_t little_endian(const unsigned char *bytes, int count) {
    uint32_t number = 0;
    while (count--)
        number = number << 8 | bytes[count];
    return number;
}

/* Moves to the samples and counts them. It fails unless they are 16-bit mono at RATE. */
static int find_samples(FILE *file, uint32_t *count) {
    unsigned char head[16];
    int fits = 0;
    if (!fread(head, 12, 1, file) || memcmp(head, "RIFF", 4) || memcmp(head + 8, "WAVE", 4))
        return 0;
    while (fread(head, 8, 1, file)) {
        uint32_t size = little_endian(head + 4, 4);
        *count = size / 2;
        if (!memcmp(head, "data", 4))
            return fits;
        if (!memcmp(head, "fmt ", 4) && size >= 16 && fread(head, 16, 1, file)) {
            fits = little_endian(head + 2, 2) == 1 && little_endian(head + 4, 4) == RATE &&
                   little_endian(head + 14, 2) == 16;
            size -= 16;
        }
        if (size > 1u << 30 || fseek(file, (long)(size + size % 2), SEEK_CUR))
            break;
    }
    return 0;
}

static void show(long start, long end) {
    printf("%.3f %.3f\n", (double)start * FRAME / RATE, (double)end * FRAME / RATE);
}

int main(int argc, char **argv) {
    int each_frame = argc == 3 && !strcmp(argv[2], "--chances");
    FILE *file = argc == 2 + each_frame ? fopen(argv[1], "rb") : NULL;
    uint32_t count;
    if (!file || !find_samples(file, &count)) {
        fprintf(stderr, "give a WAV file that is 16-bit mono at %d Hz\n", RATE);
        return 1;
    }

    float window[CONTEXT + FRAME] = {0}, chance;
    unsigned char bytes[2 * FRAME];
    long start = -1, end = 0;
    vad_reset(&state);
    for (long k = 0; k < (long)(count / FRAME) && fread(bytes, sizeof bytes, 1, file); k++) {
        memmove(window, window + FRAME, CONTEXT * sizeof *window);
        for (int n = 0; n < FRAME; n++)
            window[CONTEXT + n] = (int16_t)little_endian(bytes + 2 * n, 2) / 32768.0f;
        vad_step(&state, scratch, window, &chance);

        if (each_frame) {
            printf("%.7f\n", (double)chance);
        } else if (chance >= (start < 0 ? STARTS : ENDS)) {
            start = start < 0 ? k : start;
            end = k + 1;
        } else if (start >= 0 && k + 1 - end >= PAUSE) {
            show(start, end);
            start = -1;
        }
    }
    if (start >= 0)
        show(start, end);
    return 0;
}
