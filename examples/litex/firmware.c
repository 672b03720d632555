/* Loads the Program, runs its known sample and checks the answer. soc.py defines the addresses and PROGRAM(). */
#include "convloom.h"

#define TEXT(value) #value
#define START(stack) __asm__(".section .text.unlikely\n.global _start\n_start: li sp, " TEXT(stack) "\nj main\n.text")
START(STACK);

static void print(const char *text) {
    volatile uint32_t *uart = (volatile uint32_t *)UART; /* a character, and whether the queue is full */
    for (; *text; uart[0] = *text++)
        while (uart[1]) continue;
}

static const char *check(void) {
    convloom_core core;
    uint8_t output[sizeof PROGRAM(answer_0)];
    convloom_init(&core, (void *)CORE);
    if (convloom_load(&core, &PROGRAM(program), MEMORY, MEMORY_BYTES)) return "FAIL: the Program did not load\n";
    if (convloom_infer(&core, 0, PROGRAM(sample_0), sizeof PROGRAM(sample_0), output, sizeof output))
        return "FAIL: there was no result\n";
    for (size_t index = 0; index < sizeof output; index++)
        if (output[index] != PROGRAM(answer_0)[index]) return "FAIL: the result is wrong\n";
    return "PASS: the core gave the known answer\n";
}

int main(void) {
    print(check());
    for (volatile int wait = 0; wait < 100; wait++) continue; /* for the last characters */
    for (;;) *(volatile uint32_t *)FINISH = 1;
}
