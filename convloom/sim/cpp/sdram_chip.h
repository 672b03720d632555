// An SDR SDRAM with words of 16, 32 or 64 bits that throws on a breach of its data sheet. Times are in picoseconds.
//
// Each limit is the strictest known for the chips in docs/memory.md, which also says where a limit is a margin for a data
// sheet that was not at hand. It has four banks of 8192 rows: tie low the lines that a chip lacks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <type_traits>

#include "breach.h"

template <unsigned Bits>
class SdramChip {
  public:
    using Word = std::conditional_t<Bits == 16, uint16_t, std::conditional_t<Bits == 32, uint32_t, uint64_t>>;
    enum Op { NOP = 0, STOP = 1, READ = 2, WRITE = 3, ACTIVATE = 4, PRECHARGE = 5, REFRESH = 6, MODE = 7 };
    struct Pins {
        unsigned op, bank, address;
        bool awake, unmasked, driven;
        Word word;
    };

    static Word noise(uint64_t seed) { return seed * 0x9e3779b97f4a7c15u >> (64 - Bits); }

    // `setup` and `hold` are how long the pins are stable before and after each rising edge.
    SdramChip(int64_t period, int64_t setup, int64_t hold) : period(period) {
        require(period >= tCK, "tCK: the clock is too fast");
        require(setup >= tIS, "tIS: the pins change too soon before the clock");
        require(hold >= tIH, "tIH: the pins change too soon after the clock");
    }

    // A rising edge. The first is at one period.
    void clock(const Pins &pins) {
        now = ++edges * period;
        require(now <= refresh_by, "tREFI: refreshes are overdue");
        require(pins.awake || !awake, "CKE: it fell, and this model has no power-down");
        if (!commanded && (!pins.awake || pins.unmasked)) waiting_since = now + period;
        if (pins.op != NOP) command(pins);
        awake = pins.awake;
        // The controller drives from half a cycle before this edge until half a cycle after it.
        if (launches[edges % HISTORY].edge == edges) released = now + period + tHZ;
        if (pins.driven) require(now - period / 2 >= released, "tHZ: both ends drive the data pins");
        if (burst.left) move_word(pins);
    }

    // Whether the data pins hold a word at `time`, no more than a few cycles ago.
    bool output(int64_t time, Word &word) const {
        const int64_t edge = (time - tAC) / period;  // the one that launched it
        if (time < tAC || launches[edge % HISTORY].edge != edge || time > (edge + 1) * period + tOH) return false;
        word = launches[edge % HISTORY].word;
        return true;
    }

  private:
    static constexpr int64_t tCK = 7'500, tIS = 1'500, tIH = 1'000, tAC = 5'400, tHZ = 5'400, tOH = 2'000;
    static constexpr int64_t FIRST_REFRESHES = 8, COLUMNS = std::max(256u, 8192 / Bits), CELLS = 4 * 8192 * COLUMNS;
    static constexpr int64_t tRCD = 21'000, tRP = 21'000, tRAS = 45'000, tRC = 70'000, tRRD = 15'000, tWR = 15'000;
    static constexpr int64_t tRFC = 70'000, tMRD = 15'000, tRAS_MAX = 100'000'000;
    static constexpr int64_t tREFI = 7'812'500, POWER_UP = 200'000'000;
    static constexpr int64_t NEVER = -tRAS_MAX;
    // The data sheets ask only for 8192 refreshes in 64 ms, which a short run could never breach.
    static constexpr int MOST_OWED = 8;
    static constexpr int LATENCY = 3, HISTORY = 32, A10 = 1 << 10, SINGLE_WRITES = 1 << 9;

    struct Bank {
        bool open = true;  // for all that anyone knows at power-up
        unsigned row = 0;
        int64_t activated = NEVER, precharged = NEVER, written = NEVER;
    };

    void require(bool kept, const char *rule) const {
        if (!kept) throw Breach(rule, now);
    }

    void command(const Pins &pins) {
        require(awake && pins.awake, "CKE: a command came while it was low");
        require(now >= waiting_since + POWER_UP, "power-up: a command came before 200 us with CKE and DQM high");
        commanded = true;
        require(now >= refreshed + tRFC, "tRFC: a command came too soon after REFRESH");
        require(now >= mode_set + std::max(tMRD, 2 * period), "tMRD: a command came too soon after MODE");
        Bank &bank = banks[pins.bank];
        switch (pins.op) {
            case ACTIVATE:
                require(burst_length, "start-up: MODE is missing");
                require(now >= bank.activated + tRC, "tRC: a bank was activated twice too quickly");
                require(now >= activated + tRRD, "tRRD: two banks were activated too quickly");
                require_idle(bank);
                bank.open = true;
                bank.row = pins.address;
                bank.activated = now;
                activated = now;
                break;
            case READ:
            case WRITE:
                require(bank.open && burst_length, "state: READ or WRITE came with no open row");
                require(now >= bank.activated + tRCD, "tRCD: READ or WRITE came too soon after ACTIVATE");
                require(!(pins.address & A10), "A10: this model has no auto precharge");
                burst = {pins.op == WRITE, pins.bank, unsigned(pins.address % COLUMNS), burst_length};
                if (burst.write && single_writes) burst.left = 1;
                break;
            case PRECHARGE:
                for (Bank &candidate : banks)  // A10 asks for all banks
                    if (pins.address & A10 || &candidate == &bank) precharge(candidate);
                break;
            case REFRESH:
                require_all_idle();
                refresh_by = std::min(refresh_by + tREFI, now + MOST_OWED * tREFI);
                refreshes++;
                refreshed = now;
                break;
            case MODE:
                require(refreshes >= FIRST_REFRESHES, "start-up: refreshes are missing");
                require_all_idle();
                require(!pins.bank && (pins.address & ~3u & ~SINGLE_WRITES) == LATENCY << 4,
                        "mode: not plain bursts at latency 3");
                single_writes = pins.address & SINGLE_WRITES;
                burst_length = 1 << (pins.address & 3);
                mode_set = now;
                break;
            default: burst.left = 0;
        }
    }

    void require_idle(const Bank &bank) const {
        require(!bank.open, "state: ACTIVATE, REFRESH or MODE came with a row open");
        require(now >= bank.precharged + tRP, "tRP: a command came too soon after PRECHARGE");
    }

    void require_all_idle() const {
        for (const Bank &bank : banks) require_idle(bank);
    }

    void precharge(Bank &bank) {
        if (!bank.open) return;
        require(now >= bank.activated + tRAS, "tRAS: a row was closed too soon");
        require(bank.activated == NEVER || now <= bank.activated + tRAS_MAX, "tRAS: a row was open for too long");
        require(now >= bank.written + std::max(tWR, 2 * period), "tWR: a row was closed too soon after a write");
        if (&bank == &banks[burst.bank]) burst.left = 0;
        bank.open = false;
        bank.precharged = now;
    }

    void move_word(const Pins &pins) {
        Bank &bank = banks[burst.bank];
        Word &cell = cells[(bank.row * 4 + burst.bank) * COLUMNS + burst.column];
        require(pins.unmasked, "DQM: this model has no masked bursts");
        if (burst.write) {
            require(pins.driven, "tIS: nothing drives the data of a write");
            cell = pins.word ^ blank(&cell);
            bank.written = now;
        } else {
            const int64_t edge = edges + LATENCY - 1;
            launches[edge % HISTORY] = {edge, Word(cell ^ blank(&cell))};
        }
        burst.column = (burst.column & -burst_length) | ((burst.column + 1) & (burst_length - 1));
        burst.left--;
    }

    // What a cell holds before it is written, so that nothing can count on zeros.
    Word blank(const Word *cell) const { return noise(cell - cells.get() + 1); }

    int64_t period, now = 0, edges = 0;
    int64_t waiting_since = period;  // the first edge of the start-up wait, from which CKE and DQM have been high
    int64_t activated = NEVER, refreshed = NEVER, mode_set = NEVER, released = NEVER, refresh_by = INT64_MAX / 2;
    uint64_t refreshes = 0;
    unsigned burst_length = 0;
    bool awake = false, commanded = false, single_writes = false;
    Bank banks[4];
    struct {
        bool write;
        unsigned bank, column, left;
    } burst = {};
    struct {
        int64_t edge = -1;
        Word word = 0;
    } launches[HISTORY];
    std::unique_ptr<Word[], void (*)(void *)> cells{static_cast<Word *>(std::calloc(CELLS, Bits / 8)), std::free};
};
