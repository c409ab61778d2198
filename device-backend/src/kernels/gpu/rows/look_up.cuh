// Finds a call's misses, gives them slots, and brings the order of use up to date. It is one team.
//
// Of the indices that name a row, the last is its *leader*, and acts for it.

// A thread takes so many neighbours at a time, so that their loads overlap.
constexpr unsigned EACH = 4;
constexpr unsigned STRIDE = EACH * THREADS;

struct Lookup {
    RowSums sums;
    unsigned first_bad;
};

INLINE void stamp_rows(const RowCall& call, Lookup& team, Word base) {
#pragma unroll 4
    for (unsigned position = threadIdx.x; position < call.count; position += THREADS) {
        const long long index = index_at(call, position);
        if (is_row(call, index)) {
            atomicMax(&call.stamps[index], base + position + 1);
        } else if (!is_skipped(call, index)) {
            atomicMin(&team.first_bad, position);
        }
    }
    __syncthreads();
}

// The rows that this thread's indices of a round lead, and their places.
INLINE void find_led(
    const RowCall& call, Word base, unsigned round, unsigned (&rows)[EACH],
    unsigned (&places)[EACH]) {
    const unsigned first = round + threadIdx.x * EACH;
    Word stamps[EACH];
#pragma unroll
    for (unsigned i = 0; i < EACH; i++) {
        const long long index = first + i < call.count ? index_at(call, first + i) : -1;
        rows[i] = is_row(call, index) ? unsigned(index) : NO_ROW;
    }
#pragma unroll
    for (unsigned i = 0; i < EACH; i++) {
        stamps[i] = rows[i] == NO_ROW ? 0 : call.stamps[rows[i]];
        places[i] = rows[i] == NO_ROW ? 0 : call.places[rows[i]] & ~MISSED;
    }
#pragma unroll
    for (unsigned i = 0; i < EACH; i++) {
        if (stamps[i] != base + first + i + 1) rows[i] = NO_ROW;
    }
}

// Gives the number of misses, and that of hits in the upper half.
INLINE Word list_missing(const RowCall& call, Lookup& team, Word base) {
    Word total = 0;
#pragma unroll 1
    for (unsigned round = 0; round < call.count; round += STRIDE) {
        unsigned rows[EACH], places[EACH];
        find_led(call, base, round, rows, places);
        Word own = 0;
#pragma unroll
        for (unsigned i = 0; i < EACH; i++) {
            if (rows[i] != NO_ROW) own += places[i] == 0 ? 1 : Word(1) << 32;
        }
        unsigned next = unsigned(sum_before(own, total, team.sums));
#pragma unroll
        for (unsigned i = 0; i < EACH; i++) {
            if (rows[i] == NO_ROW) continue;
            call.places[rows[i]] = places[i] == 0 ? MISSED : places[i];
            if (places[i] == 0) call.missing[next++] = rows[i];
        }
        __syncthreads();
    }
    return total;
}

// Takes the call's own rows out of the order, and hands the slots of the first `wanted` others to
// the rows in `heirs`. Gives the number of rows that stay.
INLINE unsigned make_way(
    const RowCall& call, Lookup& team, Word base, unsigned filled, const unsigned* heirs,
    unsigned wanted) {
    Word total = 0;
#pragma unroll 1
    for (unsigned round = 0; round < filled; round += STRIDE) {
        const unsigned first = round + threadIdx.x * EACH;
        unsigned rows[EACH], own = 0;
#pragma unroll
        for (unsigned i = 0; i < EACH; i++) {
            rows[i] = first + i < filled ? call.order[first + i] : NO_ROW;
        }
#pragma unroll
        for (unsigned i = 0; i < EACH; i++) {
            if (rows[i] != NO_ROW && call.stamps[rows[i]] > base) rows[i] = NO_ROW;
            own += rows[i] != NO_ROW;
        }
        // Rows only move towards the front, and its barrier follows the round's loads.
        unsigned rank = unsigned(sum_before(own, total, team.sums));
#pragma unroll
        for (unsigned i = 0; i < EACH; i++) {
            if (rows[i] == NO_ROW) continue;
            if (rank < wanted) {
                call.places[heirs[rank]] = call.places[rows[i]] | MISSED;
                call.places[rows[i]] = 0;
            } else {
                call.order[rank - wanted] = rows[i];
            }
            rank++;
        }
        __syncthreads();
    }
    return total > wanted ? unsigned(total) - wanted : 0;
}

// Puts the call's rows that have slots behind the `kept` others.
INLINE void append_used(const RowCall& call, Lookup& team, Word base, unsigned kept) {
    Word total = kept;
#pragma unroll 1
    for (unsigned round = 0; round < call.count; round += STRIDE) {
        unsigned rows[EACH], places[EACH], own = 0;
        find_led(call, base, round, rows, places);
#pragma unroll
        for (unsigned i = 0; i < EACH; i++) own += rows[i] != NO_ROW && places[i] != 0;
        unsigned next = unsigned(sum_before(own, total, team.sums));
#pragma unroll
        for (unsigned i = 0; i < EACH; i++) {
            if (rows[i] != NO_ROW && places[i] != 0) call.order[next++] = rows[i];
        }
        __syncthreads();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) rows_look_up(const RowCall call) {
    __shared__ Lookup team;
    Books& books = *call.books;
    const Word base = books.ticks;
    const bool forgets =
        (books.is_unfinished | books.is_damaged | (books.generation ^ call.generation)) != 0;
    const unsigned filled = forgets ? 0 : books.filled;
    if (forgets) {
#pragma unroll 1
        for (unsigned row = threadIdx.x; row < call.rows; row += THREADS) call.places[row] = 0;
    }
    if (threadIdx.x == 0) team.first_bad = call.count;
    __syncthreads();

    stamp_rows(call, team, base);
    const Word found = list_missing(call, team, base);
    const unsigned misses = unsigned(found), empty = call.slots - filled;
    const unsigned fresh = misses < empty ? misses : empty;
#pragma unroll 1
    for (unsigned miss = threadIdx.x; miss < fresh; miss += THREADS) {
        call.places[call.missing[miss]] = (filled + miss + 1) | MISSED;
    }
    const unsigned kept = make_way(call, team, base, filled, call.missing + fresh, misses - fresh);
    __syncthreads();
    if (call.slots > 0) append_used(call, team, base, kept);

    if (threadIdx.x != 0) return;
    books.base = base, books.ticks = base + call.count, books.generation = call.generation;
    books.filled = filled + fresh;
    books.last_hits = unsigned(found >> 32), books.last_misses = misses, books.last_bytes = 0;
    books.is_unfinished = 1, books.is_damaged = 0;
    // Zero names a row, so it can stand for no mishap.
    if (team.first_bad < call.count) call.mishaps[0] = Word(index_at(call, team.first_bad));
}
