/* Uses the whole driver, as a user's firmware would. The test defines PAIR() and WIDE() for two Programs' symbols. */
#include <stdio.h>
#include <string.h>

#include "convloom.h"

#define CHECK(condition) \
    if (!(condition)) return printf("error in line %d\n", __LINE__), 1
#define INFER(program, model) \
    convloom_infer(&core, model, program(sample_##model), sizeof program(sample_##model), output, \
                   sizeof program(answer_##model))
#define ANSWERS(program, model) \
    (!INFER(program, model) && !memcmp(output, program(answer_##model), sizeof program(answer_##model)))

enum { BASE = 0x40000000, BYTES = 0x2000 };

/* Frees the bus, which lets the pending reset end. */
static int recovers(convloom_core *core, int *broken) {
    *broken = 0;
    for (int polls = 0; polls < 1000; polls++) core->read(core->context, CONVLOOM_STATUS);
    return !convloom_load(core, &PAIR(program), BASE, BYTES);
}

int firmware(uint32_t (*read)(void *, uint32_t), void (*write)(void *, uint32_t, uint32_t), void *system, int *broken) {
    static uint32_t words[sizeof PAIR(words) / sizeof(uint32_t)];
    uint8_t output[sizeof WIDE(answer_0)];
    convloom_program changed = PAIR(program);
    convloom_core core;
    convloom_init(&core, system);
    core.read = read, core.write = write, core.patience = 5000;

    CHECK(INFER(PAIR, 0) == CONVLOOM_ERROR_EMPTY);
    CHECK(convloom_load(&core, &WIDE(program), BASE, BYTES / 2) == CONVLOOM_ERROR_ARGUMENT);
    CHECK(convloom_load(&core, &WIDE(program), BASE + 4, BYTES) == CONVLOOM_ERROR_ARGUMENT);
    CHECK(convloom_load(&core, &WIDE(program), 0xfffff000, BYTES) == CONVLOOM_ERROR_ARGUMENT);
    CHECK(!convloom_load(&core, &WIDE(program), BASE, BYTES));
    CHECK(ANSWERS(WIDE, 0));

    CHECK(!convloom_load(&core, &PAIR(program), BASE, BYTES));
    CHECK(ANSWERS(PAIR, 1) && ANSWERS(PAIR, 0) && ANSWERS(PAIR, 1));
    CHECK(convloom_take_events(&core) == (CONVLOOM_EVENTS_LOADED | CONVLOOM_EVENTS_OUTPUT | CONVLOOM_EVENTS_RESULT));
    CHECK(!convloom_take_events(&core));
    CHECK(INFER(WIDE, 0) == CONVLOOM_ERROR_ARGUMENT);
    printf("%s\n", PAIR(program).models[1].name);
    for (uint32_t index = 0; index < 16; index++) printf("%u ", (unsigned)convloom_counter(&core, 0, index));

    convloom_route(&core, CONVLOOM_ROUTE_STREAM_IN);
    CHECK(INFER(PAIR, 1) == CONVLOOM_ERROR_BUSY);
    convloom_route(&core, 0);
    CHECK(convloom_receive(&core, output, 3) == CONVLOOM_ERROR_TIMEOUT);
    for (size_t size = 3; size < 7; size += 3) {
        write(system, CONVLOOM_INPUT, 1);
        write(system, CONVLOOM_INPUT_LAST, PAIR(sample_1)[0] | PAIR(sample_1)[1] << 8);
        CHECK(INFER(PAIR, 1) == CONVLOOM_ERROR_BUSY);
        CHECK(convloom_receive(&core, memset(output, 0, size), size) == (size > 3 ? CONVLOOM_ERROR_RESULT : CONVLOOM_OK));
        CHECK(!memcmp(output, PAIR(answer_1), 3));
    }

    /* An abort at any moment of a task whose maps pass through the memory, until one comes too late. */
    uint32_t status = 0, aborts = 0;
    for (; !(status & CONVLOOM_STATUS_WAITING); aborts++) {
        CHECK(!convloom_load(&core, &WIDE(program), BASE, BYTES) && ANSWERS(WIDE, 0));
        for (uint32_t polls = 0, left = (sizeof WIDE(sample_0) + 3) / 4; polls < 7 * aborts; polls++) {
            status = read(system, CONVLOOM_STATUS);
            if (left && status & CONVLOOM_STATUS_ROOM) write(system, --left ? CONVLOOM_INPUT : CONVLOOM_INPUT_LAST, polls);
        }
    }
    CHECK(aborts > 30);

    for (const char *channel = "awbAr"; *channel; channel++) {
        CHECK(!convloom_load(&core, &WIDE(program), BASE, BYTES));
        *broken = *channel;
        CHECK(INFER(WIDE, 0) == CONVLOOM_ERROR_MEMORY && convloom_take_events(&core) & CONVLOOM_EVENTS_FAILED);
        CHECK(convloom_reset(&core) == CONVLOOM_ERROR_MEMORY);
        CHECK(recovers(&core, broken) && ANSWERS(PAIR, 0));
    }
    *broken = 'b'; /* which only the bus's master can see, since a load reads nothing */
    CHECK(convloom_load(&core, &PAIR(program), BASE, BYTES) == CONVLOOM_ERROR_MEMORY);
    CHECK(convloom_reset(&core) == CONVLOOM_ERROR_MEMORY);
    CHECK(recovers(&core, broken));

    CHECK(!convloom_load(&core, &WIDE(program), BASE, BYTES));
    *broken = 'e';
    CHECK(INFER(WIDE, 0) == CONVLOOM_ERROR_MEMORY);
    *broken = 0;
    changed.words = memcpy(words, PAIR(words), sizeof words);
    words[changed.word_count - 3] ^= 1;
    CHECK(convloom_load(&core, &changed, BASE, BYTES) == CONVLOOM_ERROR_CORRUPT);
    changed.word_count = 40;
    CHECK(convloom_load(&core, &changed, BASE, BYTES) == CONVLOOM_ERROR_CORRUPT);
    changed.design_id++;
    CHECK(convloom_load(&core, &changed, BASE, BYTES) == CONVLOOM_ERROR_FOREIGN);
    CHECK(!convloom_load(&core, &PAIR(program), BASE, BYTES) && ANSWERS(PAIR, 0));
    return 0;
}
