// What `kernels.cpp` needs of `teams.cpp`.

using Word = unsigned long long;

extern "C" {
// A launch may touch only what has been granted. A read of what is polled lets other teams run.
enum Access { READ, WRITE, POLL };
void grant(const void* start, Word len, Access access);
using Kernel = void (*)(const void* argument);
// Runs a launch to its end, and takes back all grants.
void run(Kernel kernel, const void* argument, unsigned teams, unsigned wave, Word seed);

__attribute__((const)) unsigned thread_number(), team_number(), team_count();
// All threads that meet must come from the same line.
void barrier(int line);
Word shuffle_up(Word value, unsigned distance, unsigned width, int line);
unsigned* atomically(unsigned* word);
}
