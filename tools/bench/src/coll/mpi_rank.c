// One rank of an MPI job: the twin of our_rank.rs, our_calls.rs and data.rs.
//
// usage: coll-rank SOCKET CORES
//
// SOCKET is an abstract name, and job.rs describes what is said over it. CORES is the list that
// cores.rs writes. `cargo xtask bench` compiles this file once with each MPI.

#define _GNU_SOURCE
#include <math.h>
#include <mpi.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

// work.rs and data.rs explain these.
enum { MOST_BYTES = 64 << 20, LARGE = 16 << 10, BATCH = 256, RING = 16, LINE = 16 };
enum { PERIOD = 4093, RANK_STEP = 251, CALL_STEP = 31, MOST_RANKS = 64 };

enum operation {
    BARRIER, BROADCAST, ALLREDUCE, ALLGATHER, SCATTER_BLOCK, SCATTER_V, ALLTOALL, ROUND_TRIP
};
static const char *const NAMES[] = {"barrier",        "broadcast",        "allreduce", "allgather",
                                    "reduce-scatter", "reduce-scatter-v", "alltoall",  "round-trip"};

static int rank, size;
static float values[2 * PERIOD], sums[2 * PERIOD];
static float *input, *output;
// Counts checked calls. It moves the data and the root.
static size_t turn;

// The order in hand.
static enum operation operation;
static int whole, part, in_place, parts[MOST_RANKS];

static void fail(const char *why) {
    fprintf(stderr, "MPI rank %d: %s\n", rank, why);
    exit(1);
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void make_data(void) {
    uint32_t state = 1;
    for (int i = 0; i < PERIOD; i++) {
        state = state * 1664525u + 1013904223u;
        values[i] = values[i + PERIOD] = (float)((state >> 16) + 1) / 1024;
    }
    for (int i = 0; i < 2 * PERIOD; i++)
        for (int peer = 0; peer < size; peer++) sums[i] += values[(i + peer * RANK_STEP) % PERIOD];
}

static const float *window(const float *table, int of_rank, size_t offset) {
    return table + (turn * CALL_STEP + of_rank * RANK_STEP + offset) % PERIOD;
}

static size_t piece_bytes(int left) { return (left < PERIOD ? left : PERIOD) * sizeof(float); }

static void fill(float *to, int count) {
    const float *from = window(values, rank, 0);
    for (int i = 0; i < count; i += PERIOD) memcpy(to + i, from, piece_bytes(count - i));
}

static void expect(const float *found, int count, const float *wanted) {
    for (int i = 0; i < count; i += PERIOD)
        if (memcmp(found + i, wanted, piece_bytes(count - i))) fail("a wrong result");
}

static void write_input(float *in) {
    if (operation == ALLGATHER)
        fill(in + (in_place ? rank * part : 0), part);
    else
        fill(in, whole);
}

static void read_result(const float *in, const float *out) {
    const float *result = in_place ? in : out;
    switch (operation) {
    case BARRIER: break;
    case ROUND_TRIP: expect(out, whole, window(values, 1 - rank, 0)); break;
    case BROADCAST: expect(result, whole, window(values, turn % size, 0)); break;
    case ALLREDUCE: expect(result, whole, window(sums, 0, 0)); break;
    case SCATTER_BLOCK:
    case SCATTER_V: expect(result, part, window(sums, 0, rank * part)); break;
    case ALLGATHER:
    case ALLTOALL:
        for (int peer = 0; peer < size; peer++) {
            size_t offset = operation == ALLTOALL ? rank * part : 0;
            expect(result + peer * part, part, window(values, peer, offset));
        }
    }
}

// An error ends the job: that is MPI's default.
static inline void call(float *in, float *out, int root) {
    const void *from = in_place ? MPI_IN_PLACE : in;
    float *to = in_place ? in : out;
    MPI_Comm all = MPI_COMM_WORLD;
    switch (operation) {
    case BARRIER: MPI_Barrier(all); break;
    case BROADCAST: MPI_Bcast(in, whole, MPI_FLOAT, root, all); break;
    case ALLREDUCE: MPI_Allreduce(from, to, whole, MPI_FLOAT, MPI_SUM, all); break;
    case ALLGATHER: MPI_Allgather(from, part, MPI_FLOAT, to, part, MPI_FLOAT, all); break;
    case SCATTER_BLOCK: MPI_Reduce_scatter_block(from, to, part, MPI_FLOAT, MPI_SUM, all); break;
    case SCATTER_V: MPI_Reduce_scatter(from, to, parts, MPI_FLOAT, MPI_SUM, all); break;
    case ALLTOALL: MPI_Alltoall(from, part, MPI_FLOAT, to, part, MPI_FLOAT, all); break;
    case ROUND_TRIP:
        if (rank == 0) MPI_Send(in, whole, MPI_FLOAT, 1, 0, all);
        MPI_Recv(out, whole, MPI_FLOAT, 1 - rank, 0, all, MPI_STATUS_IGNORE);
        if (rank == 1) MPI_Send(in, whole, MPI_FLOAT, 0, 0, all);
    }
}

static double checked_call(void) {
    int root = ++turn % size;
    write_input(input);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = microseconds();
    call(input, output, root);
    double time = microseconds() - start;
    read_result(input, output);
    return time;
}

static double batch(void) {
    int stride = (whole + LINE - 1) / LINE * LINE, root = 0;
    for (int i = 0; i < RING; i++) write_input(input + i * stride);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = microseconds();
    for (int i = 0; i < BATCH; i++) {
        call(input + i % RING * stride, output + i % RING * stride, root);
        root = root + 1 == size ? 0 : root + 1;
    }
    double time = microseconds() - start;
    for (int i = 0; i < RING * stride; i++)
        if (input[i] != 0 && !isnormal(input[i])) fail("a sum left the normal range");
    checked_call();
    return time / BATCH;
}

static double sample(int lead_in, int repeats) {
    double total = 0;
    for (int i = -lead_in; i < repeats; i++) {
        double time = whole * sizeof(float) < LARGE ? batch() : checked_call();
        if (i >= 0) total += time;
    }
    // No rank stops making progress while another is still in a call.
    MPI_Barrier(MPI_COMM_WORLD);
    return total / repeats;
}

// Runs before MPI starts, so that MPI's memory lies near the core.
static void confine(char *cores) {
    const char *number = getenv("OMPI_COMM_WORLD_RANK") ?: getenv("PMI_RANK");
    if (!number) fail("no launcher gave this process a rank");
    char *own = NULL;
    for (int i = 0; i <= atoi(number); i++) own = strsep(&cores, ",");
    cpu_set_t set;
    CPU_ZERO(&set);
    while (own) CPU_SET(atoi(strsep(&own, "+")), &set);
    if (sched_setaffinity(0, sizeof set, &set)) fail("can't be pinned");
}

static int connect_to(const char *name) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path + 1, name, sizeof address.sun_path - 2);
    socklen_t len = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address.sun_path + 1);
    int driver = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(driver, (struct sockaddr *)&address, len)) fail("can't reach the driver");
    return driver;
}

static float *map_buffer(void) {
    void *at = mmap(NULL, MOST_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (at == MAP_FAILED) fail("out of memory");
    return at;
}

static enum operation named(const char *name) {
    for (size_t i = 0; i < sizeof NAMES / sizeof *NAMES; i++)
        if (!strcmp(name, NAMES[i])) return i;
    fail("an unknown operation");
    return BARRIER;
}

int main(int argc, char **argv) {
    if (argc != 3) fail("usage: coll-rank SOCKET CORES");
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    // Under Yama, this is what lets MPI copy straight from a peer's memory.
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    confine(argv[2]);
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (size > MOST_RANKS) fail("too many ranks");
    make_data();
    input = map_buffer();
    output = map_buffer();

    int driver = connect_to(argv[1]), len, lead_in, repeats;
    static char version[MPI_MAX_LIBRARY_VERSION_STRING];
    MPI_Get_library_version(version, &len);
    char *number = version + strcspn(version, "0123456789"), name[32];
    dprintf(driver, "%d %.*s\n", rank, (int)strspn(number, "0123456789."), number);

    FILE *orders = fdopen(driver, "r");
    while (fscanf(orders, "%31s %d %d %d %d", name, &whole, &in_place, &lead_in, &repeats) == 5) {
        operation = named(name);
        part = whole / size;
        for (int peer = 0; peer < size; peer++) parts[peer] = part;
        dprintf(driver, "%.6f\n", sample(lead_in, repeats));
    }
    MPI_Finalize();
}
