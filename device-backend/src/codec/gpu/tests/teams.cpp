// Runs a few teams at a time, in a seeded order, with a fiber for each thread.
//
// It ends the process on an access outside what was granted, on two threads that touch a byte of
// shared memory with no barrier between, on a meeting that some thread misses, and on a hang.

#undef _FORTIFY_SOURCE  // It refuses a jump to another stack.
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "emulator.h"

constexpr unsigned THREADS = 256, RESIDENT = 4, STACK = 32 << 10, MOST_SHARED = 3 * (48 << 10);

extern char __start_shared_memory[], __stop_shared_memory[];

struct Meeting {
    unsigned arrived, ended;
    int line;
};

struct Thread {
    jmp_buf place;
    // It can go on once this meeting has ended so many times.
    const Meeting* meeting;
    unsigned ended, shuffles;
    bool is_made, is_running;
    alignas(16) char stack[STACK];
};

struct Team {
    unsigned number, running;
    Meeting all, waves[THREADS / 32];
    Word offered[2][THREADS];
    char shared[MOST_SHARED];
    Thread threads[THREADS];
};

// Who has read, written and atomically changed a byte since the last barrier, counted from 1.
struct Shadow {
    unsigned epoch;
    unsigned short who[3];
};
constexpr unsigned ATOMIC = 2, SEVERAL = 0xffff;

static Team teams[RESIDENT], *team;
static Thread* thread;
static jmp_buf scheduler;
static Shadow shadows[MOST_SHARED];
static struct { const char* start; Word len; Access access; } grants[64];
static struct { Kernel kernel; const void* argument; unsigned teams, wave; } launch;
static unsigned grant_count, epoch, me;
static Word state, progress;

static void require(bool holds, const char* mistake) {
    if (holds) return;
    fprintf(stderr, "\nemulated kernel, team %u, thread %u: %s\n", team->number, me, mistake);
    abort();
}

static unsigned below(unsigned limit) {
    state = state * 0x5851f42d4c957f2d + 1;
    return (state >> 33) % limit;
}

static void give_way() {
    if (!_setjmp(thread->place)) _longjmp(scheduler, 1);
}

static void meet(Meeting& meeting, unsigned size, int line) {
    require(meeting.arrived == 0 || meeting.line == line, "threads meet from different lines");
    thread->meeting = &meeting, thread->ended = meeting.ended + 1;
    meeting.line = line, progress++;
    if (++meeting.arrived == size) meeting.arrived = 0, meeting.ended++;
    give_way();
    thread->meeting = nullptr;
}

static void check(const void* address, Word len, unsigned how) {
    if (!thread) return;
    const auto lies_in = [&](const char* start, Word room) {
        return Word(address) - Word(start) < room && Word(address) + len <= Word(start) + room;
    };
    if (lies_in(thread->stack, STACK)) return;
    if (lies_in(__start_shared_memory, __stop_shared_memory - __start_shared_memory)) {
        Shadow* first = &shadows[static_cast<const char*>(address) - __start_shared_memory];
        for (Shadow* it = first; it < first + len; it++) {
            if (it->epoch != epoch) *it = {epoch, {}};
            for (unsigned other = 0; other < 3; other++) {
                const bool is_alone = it->who[other] == 0 || it->who[other] == me + 1;
                require(is_alone || (other == how && how != WRITE), "a race in shared memory");
            }
            it->who[how] = it->who[how] == 0 || it->who[how] == me + 1 ? me + 1 : SEVERAL;
        }
        return;
    }
    for (auto* it = grants; it < grants + grant_count; it++) {
        if (!lies_in(it->start, it->len) || (how != READ && it->access == READ)) continue;
        if (it->access == POLL && how != WRITE) give_way();
        return;
    }
    require(false, "an access outside its memory");
}

// A fiber serves one team after another.
static void serve() {
    for (;;) {
        launch.kernel(launch.argument);
        thread->is_running = false, team->running--, progress++;
        give_way();
    }
}

static void resume() {
    if (_setjmp(scheduler)) return;
    if (thread->is_made) _longjmp(thread->place, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {thread->stack, 0, STACK};
    makecontext(&context, serve, 0);
    thread->is_made = true;
    setcontext(&context);
}

// Runs the team until a barrier ends, and says whether one did.
static bool run_to_barrier() {
    const unsigned ended = team->all.ended;
    epoch++;
    for (Word before = progress - 1; progress != before;) {
        before = progress;
        const unsigned first = below(THREADS), stride = below(THREADS) | 1;
        for (unsigned i = 0; i < THREADS && team->all.ended == ended; i++) {
            me = (first + i * stride) % THREADS, thread = &team->threads[me];
            const bool waits = thread->meeting && thread->meeting->ended != thread->ended;
            if (thread->is_running && !waits) resume();
        }
    }
    thread = nullptr;
    return team->all.ended != ended;
}

extern "C" {

void grant(const void* start, Word len, Access access) {
    grants[grant_count++] = {static_cast<const char*>(start), len, access};
}

void run(Kernel kernel, const void* argument, unsigned count, unsigned wave, Word seed) {
    const Word shared = __stop_shared_memory - __start_shared_memory;
    launch = {kernel, argument, count, wave}, state = seed;
    // Nothing promises that teams start in order, or that more than one runs at a time.
    const unsigned resident = below(8) == 0 ? 1 : RESIDENT, first = below(count);
    for (unsigned started = 0, ended = 0, idle = 0; ended < count;) {
        team = &teams[below(resident)];
        require(shared <= MOST_SHARED, "too much shared memory");
        if (team->running == 0) {
            if (started == count) continue;
            team->number = (first + count - started++) % count, team->running = THREADS;
            for (Thread& it : team->threads) it.is_running = true, it.shuffles = 0;
            memset(team->shared, below(256), shared);
        }
        const Word before = progress;
        memcpy(__start_shared_memory, team->shared, shared);
        for (unsigned turn = below(2) == 0 ? 1 : 1 + below(40); turn > 0; turn--) {
            if (!run_to_barrier()) break;
        }
        memcpy(team->shared, __start_shared_memory, shared);
        ended += team->running == 0;
        idle = progress == before ? idle + 1 : 0;
        require(idle < 1000, "a hang");
    }
    grant_count = 0;
}

unsigned thread_number() { return me; }
unsigned team_number() { return team->number; }
unsigned team_count() { return launch.teams; }

void barrier(int line) { meet(team->all, THREADS, line); }

Word shuffle_up(Word value, unsigned distance, unsigned width, int line) {
    require(width <= launch.wave, "a shuffle is wider than the wavefront");
    Word* offered = team->offered[thread->shuffles++ % 2];
    offered[me] = value;
    meet(team->waves[me / launch.wave], launch.wave, line);
    return me % width >= distance ? offered[me - distance] : value;
}

unsigned* atomically(unsigned* word) {
    check(word, sizeof(*word), ATOMIC);
    return word;
}

void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_read_range(void* address, Word len) { check(address, len, READ); }
void __tsan_write_range(void* address, Word len) { check(address, len, WRITE); }
#define ACCESSES(len)                                                             \
    void __tsan_read##len(void* address) { check(address, len, READ); }           \
    void __tsan_unaligned_read##len(void* address) { check(address, len, READ); } \
    void __tsan_write##len(void* address) { check(address, len, WRITE); }         \
    void __tsan_unaligned_write##len(void* address) { check(address, len, WRITE); }
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)
}
