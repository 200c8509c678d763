/* The harness's system on a bare Cortex-M board. Semihosting lends it the emulator's files. */
#include <stddef.h>

enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 0x20, READING = 1, WRITING = 5, ENDED = 0x20026 };
int main(void);
static size_t input, output;
static long long stack[2048];

static size_t ask(size_t operation, size_t a, size_t b, size_t c) {
    size_t arguments[] = {a, b, c};
    register size_t r0 __asm__("r0") = operation, *r1 __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

size_t get(void *start, size_t size) { return size - ask(READ, input, (size_t)start, size); }

void put(const void *start, size_t size) { ask(WRITE, output, (size_t)start, size); }

int round_upwards(void) {
    __builtin_arm_set_fpscr(__builtin_arm_get_fpscr() | 1 << 22);
    return 1;
}

static void fault(void) { ask(EXIT, ENDED, 255, 0); }

void reset(void) {
    *(volatile unsigned *)0xE000ED88 |= 15 << 20; /* turns the floating-point unit on */
    __asm__ volatile("isb" ::: "memory");
    input = ask(OPEN, (size_t)"input", READING, 5);
    output = ask(OPEN, (size_t)"output", WRITING, 6);
    ask(EXIT, ENDED, (size_t)main(), 0);
}

const struct { void *stack; void (*handlers[6])(void); } vectors __attribute__((section(".vectors"))) =
    {stack + 2048, {reset, fault, fault, fault, fault, fault}};
