// Clocks a design's `memory` domain, and joins its `sdram` port to the chip through the I/O cells and the board.
// For a design without that port it only settles the design.
#pragma once

#include "dut.h"
#include "sdram_chip.h"

class SdramBoard {
  public:
    struct Options {
        int64_t period, delay;  // in picoseconds; see bench.py's `Wiring`
        int64_t stuck_data, stuck_address;
    };

    SdramBoard(Dut &dut, const Options &options) : dut(dut), options(options) {}

#ifndef DUT_HAS_sdram__control
    void run_until(int64_t, int64_t stamp) {
        dut.eval();
        dut.dump(stamp);
    }
#else
    // Makes the memory clock's rising edges up to `time`, and settles the design, which the caller must do once more
    // before the next call. Sharing those two passes with another clock makes this clock nearly free. So a waveform
    // shows these edges from `stamp` on, and not quite at their own times.
    void run_until(int64_t time, int64_t stamp) {
        for (bool again = false;; again = true) {
            const bool due = (edges + 1) * options.period <= time;
            if (again && !due) return;
            if (again) settle(stamp++);
            dut.memory_clk.set(due);
            settle(stamp++);
            if (!due) return;
            dut.memory_clk.set(0);
            after_edge();
        }
    }
#endif

#ifdef DUT_HAS_memory_stalls
    void stall(bool command, bool write, bool read) { dut.memory_stalls.set(command | write << 1 | read << 2); }

    // Whether the core has a reason to wait.
    bool excused() const {
        return dut.memory_stalls.get() || (!dut.sdram_started.get() && edges < MOST_START_UP_CYCLES);
    }
#else
    void stall(bool, bool, bool) {}
    bool excused() const { return false; }
#endif

  private:
    Dut &dut;
    Options options;

#ifdef DUT_HAS_sdram__control
    static constexpr unsigned BITS = decltype(Dut::sdram__written)::width;
    using Word = SdramChip<BITS>::Word;

    // The ECP5's DDR cells: edges from a register of the fabric to the pin, and from a sample to the fabric's register.
    static constexpr int OUT_LATENCY = 3, IN_LATENCY = 2;
    static constexpr int64_t TAP = 25, MOST_TAPS = 127, SKEW = 1'000;  // between any two pins, with jitter
    static constexpr int64_t MOST_START_UP_CYCLES = 90'000;

    void settle(int64_t stamp) {
        dut.eval();
        dut.dump(stamp);
    }

    // The chip runs ahead of us: its edge n is half a cycle after our edge n + OUT_LATENCY.
    void after_edge() {
        edges++;
        const unsigned control = dut.sdram__control.get();
        const unsigned bank = control >> 3 & 3;
        const unsigned address = control >> 5 & 0x1fff;
        const unsigned lines = (bank << 13 | address) & ~options.stuck_address;
        SdramChip<BITS>::Pins pins;
        pins.op = control & 7;
        pins.bank = lines >> 13;
        pins.address = lines & 0x1fff;
        pins.awake = control >> 18 & 1;
        pins.unmasked = control >> 19 & 1;
        pins.driven = dut.sdram__drive.get();
        pins.word = dut.sdram__written.get();
        chip.clock(pins);

        // The input delay grows by a tap each time that `delay_step` falls.
        const bool step = dut.sdram__delay_step.get();
        if (stepping && !step && taps < MOST_TAPS) taps++;
        if (dut.sdram__delay_clear.get()) taps = 0;
        stepping = step;
        const int64_t half = options.period / 2;
        const int64_t lag = half + options.delay + taps * TAP;
        const int64_t rising = (edges + 1 - IN_LATENCY - OUT_LATENCY) * options.period - lag;
        const Word samples[] = {sample(rising), sample(rising + half)};
        dut.sdram__sampled.write(samples);
    }

    // The data pins at `time`. They are noise unless the chip holds them steady around it.
    Word sample(int64_t time) {
        Word early, late;
        if (chip.output(time - SKEW / 2, early) && chip.output(time + SKEW / 2, late) && early == late)
            return early & ~options.stuck_data;
        return chip.noise(time);
    }

    SdramChip<BITS> chip{options.period, options.period / 2 - SKEW, options.period / 2 - SKEW};
    int64_t edges = 0, taps = 0;
    bool stepping = false;
#endif
};
