// Streams, which are threads, and events. One lock guards them all, and no work runs under it.

#include "stand_in.h"

#include <time.h>

// How long a copy lies ready before it starts, so that a missing wait shows. Copies that were
// queued together serve it together.
enum { DELAY_NS = 30000, SECOND_NS = 1000000000 };

// A place in a stream.
typedef struct {
    pthread_cond_t on_passing;
    bool passed;
    int holders;
} Mark;

typedef struct Work {
    struct Work *next;
    enum { COPY, FILL, KERNEL, CALL, PASS, AWAIT } kind;
    int64_t queued_at;
    void *to;
    const void *from;
    size_t len;
    int byte;
    hipStreamCallback_t callback;
    hipStream_t handle; // With `to`, the callback's arguments.
    Mark *mark;
} Work;

typedef struct ihipStream_t {
    struct ihipStream_t *next;
    int device;
    pthread_t thread;
    pthread_cond_t on_work;
    Work *first, *last; // Work stays in the queue until it has ended.
    bool closing;
} Stream;

typedef struct ihipEvent_t {
    int device;
    Mark *mark; // Null if there is nothing to wait for.
} Event;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Stream *streams, *null_streams[DEVICES];

static hipError_t unlock(hipError_t passed_on) {
    pthread_mutex_unlock(&lock);
    return passed_on;
}

#define ANSWER_WITH_STREAMS(work) ANSWER((pthread_mutex_lock(&lock), unlock(work)))

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * SECOND_NS + time.tv_nsec;
}

static void let_go(Mark *mark) {
    if (mark && !--mark->holders) {
        pthread_cond_destroy(&mark->on_passing);
        free(mark);
    }
}

static void await_and_let_go(Mark *mark) {
    while (mark && !mark->passed) pthread_cond_wait(&mark->on_passing, &lock);
    let_go(mark);
}

static void perform(const Work *work, int64_t resumed_at) {
    if (work->kind == CALL) {
        work->callback(work->handle, hipSuccess, work->to);
        return;
    }
    int64_t due = (work->queued_at > resumed_at ? work->queued_at : resumed_at) + DELAY_NS;
    struct timespec time = {.tv_sec = due / SECOND_NS, .tv_nsec = due % SECOND_NS};
    if (now() < due) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
    if (work->kind == COPY) memmove(work->to, work->from, work->len);
    else if (work->kind == KERNEL) work->callback(work->handle, hipSuccess, work->to);
    else memset(work->to, work->byte, work->len);
}

static void *serve(void *argument) {
    Stream *stream = argument;
    int64_t resumed_at = 0;
    pthread_mutex_lock(&lock);
    for (;;) {
        while (!stream->first && !stream->closing) pthread_cond_wait(&stream->on_work, &lock);
        Work *work = stream->first;
        if (!work) break;
        if (work->kind == PASS) {
            work->mark->passed = true;
            pthread_cond_broadcast(&work->mark->on_passing);
            let_go(work->mark);
        } else if (work->kind == AWAIT) {
            await_and_let_go(work->mark);
        } else {
            pthread_mutex_unlock(&lock);
            perform(work, resumed_at);
            pthread_mutex_lock(&lock);
        }
        if (work->kind == AWAIT || work->kind == CALL) resumed_at = now();
        stream->first = work->next;
        free(work);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

static Stream *new_stream(void) {
    Stream *stream = new_zeroed(sizeof *stream);
    *stream =
        (Stream){.next = streams, .device = current_device, .on_work = PTHREAD_COND_INITIALIZER};
    if (pthread_create(&stream->thread, NULL, serve, stream)) {
        free(stream);
        return NULL;
    }
    is_in_use[current_device] = true;
    pthread_setname_np(stream->thread, "hip-stream");
    return streams = stream;
}

// Null if the handle is not that of a live stream.
static Stream *find(hipStream_t handle) {
    if (!handle || handle == hipStreamPerThread) {
        if (!null_streams[current_device]) null_streams[current_device] = new_stream();
        return null_streams[current_device];
    }
    Stream *stream = streams;
    while (stream && (stream != handle || stream->closing)) stream = stream->next;
    return stream;
}

static hipError_t push(Stream *stream, Work work) {
    if (!stream) return hipErrorInvalidHandle;
    Work *queued = new_zeroed(sizeof *queued);
    *queued = work;
    queued->queued_at = now();
    *(stream->first ? &stream->last->next : &stream->first) = queued;
    stream->last = queued;
    pthread_cond_signal(&stream->on_work);
    return hipSuccess;
}

// The end of the work queued so far, which the caller holds. Null if there is none.
static Mark *mark_end(Stream *stream) {
    if (!stream->first) return NULL;
    Mark *mark = new_zeroed(sizeof *mark);
    *mark = (Mark){.on_passing = PTHREAD_COND_INITIALIZER, .holders = 2};
    push(stream, (Work){.kind = PASS, .mark = mark});
    return mark;
}

static hipError_t synchronize(Stream *stream) {
    if (!stream) return hipErrorInvalidHandle;
    await_and_let_go(mark_end(stream));
    return hipSuccess;
}

hipError_t queue_copy(hipStream_t handle, void *to, const void *from, size_t len, bool wait) {
    pthread_mutex_lock(&lock);
    Stream *stream = find(handle);
    hipError_t code = push(stream, (Work){.kind = COPY, .to = to, .from = from, .len = len});
    return unlock(wait ? synchronize(stream) : code);
}

hipError_t queue_fill(hipStream_t handle, void *to, int byte, size_t len) {
    pthread_mutex_lock(&lock);
    return unlock(push(find(handle), (Work){.kind = FILL, .to = to, .byte = byte, .len = len}));
}

hipError_t queue_kernel(hipStream_t handle, hipStreamCallback_t run, void *data) {
    pthread_mutex_lock(&lock);
    return unlock(push(find(handle), (Work){.kind = KERNEL, .callback = run, .to = data}));
}

hipError_t wait_for_streams(int device) {
    pthread_mutex_lock(&lock);
    size_t count = 0;
    for (Stream *stream = streams; stream; stream = stream->next) count++;
    // Streams come and go during a wait, so all are marked before the first one.
    Mark **marks = new_zeroed((count + 1) * sizeof *marks), **next = marks;
    for (Stream *stream = streams; stream; stream = stream->next) {
        if (device == EVERY_DEVICE || device == stream->device) *next++ = mark_end(stream);
    }
    while (next != marks) await_and_let_go(*--next);
    free(marks);
    return unlock(hipSuccess);
}

hipError_t hipDeviceSynchronize(void) { ANSWER(wait_for_streams(current_device)); }

static hipError_t create_stream(hipStream_t *result, unsigned flags) {
    if (!result || flags > hipStreamNonBlocking) return hipErrorInvalidValue;
    // Nothing here orders a stream against the null stream.
    if (flags != hipStreamNonBlocking) return hipErrorNotSupported;
    return (*result = new_stream()) ? hipSuccess : hipErrorOutOfMemory;
}

hipError_t hipStreamCreateWithFlags(hipStream_t *result, unsigned flags) {
    ANSWER_WITH_STREAMS(create_stream(result, flags));
}

// Priorities change nothing here. Ours must be the greatest, which is the lowest number.
hipError_t hipStreamCreateWithPriority(hipStream_t *result, unsigned flags, int priority) {
    ANSWER_WITH_STREAMS(priority == -1 ? create_stream(result, flags) : hipErrorInvalidValue);
}

static hipError_t get_priorities(int *least, int *greatest) {
    if (least) *least = 1;
    if (greatest) *greatest = -1;
    return hipSuccess;
}

hipError_t hipDeviceGetStreamPriorityRange(int *least, int *greatest) {
    ANSWER(get_priorities(least, greatest));
}

static hipError_t destroy_stream(hipStream_t handle) {
    Stream *stream = find(handle);
    if (!stream || stream != handle) return hipErrorInvalidHandle;
    stream->closing = true;
    pthread_cond_signal(&stream->on_work);
    pthread_mutex_unlock(&lock);
    // From the stream's own callback, HIP would wait for ever.
    if (pthread_join(stream->thread, NULL)) abort();
    pthread_mutex_lock(&lock);
    Stream **link = &streams;
    while (*link != stream) link = &(*link)->next;
    *link = stream->next;
    pthread_cond_destroy(&stream->on_work);
    free(stream);
    return hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t handle) { ANSWER_WITH_STREAMS(destroy_stream(handle)); }

int device_of(hipStream_t handle) {
    pthread_mutex_lock(&lock);
    Stream *stream = find(handle);
    int device = stream ? stream->device : -1;
    pthread_mutex_unlock(&lock);
    return device;
}

int hipGetStreamDeviceId(hipStream_t handle) {
    hipError_t code;
    return is_refused(__func__, &code) ? -1 : device_of(handle);
}

static hipError_t query_stream(const Stream *stream) {
    if (!stream) return hipErrorInvalidHandle;
    return stream->first ? hipErrorNotReady : hipSuccess;
}

hipError_t hipStreamQuery(hipStream_t handle) { ANSWER_WITH_STREAMS(query_stream(find(handle))); }

hipError_t hipStreamSynchronize(hipStream_t handle) {
    ANSWER_WITH_STREAMS(synchronize(find(handle)));
}

hipError_t hipStreamAddCallback(hipStream_t handle, hipStreamCallback_t callback, void *data,
                                unsigned flags) {
    Work work = {.kind = CALL, .callback = callback, .handle = handle, .to = data};
    ANSWER_WITH_STREAMS(callback && !flags ? push(find(handle), work) : hipErrorInvalidValue);
}

static hipError_t create_event(hipEvent_t *result, unsigned flags) {
    unsigned known = hipEventBlockingSync | hipEventDisableTiming | hipEventReleaseToSystem;
    if (!result || flags & ~known) return hipErrorInvalidValue;
    *result = new_zeroed(sizeof(Event));
    (*result)->device = current_device;
    return hipSuccess;
}

hipError_t hipEventCreateWithFlags(hipEvent_t *result, unsigned flags) {
    ANSWER(create_event(result, flags));
}

static hipError_t destroy_event(Event *event) {
    if (!event) return hipErrorInvalidHandle;
    let_go(event->mark);
    free(event);
    return hipSuccess;
}

hipError_t hipEventDestroy(hipEvent_t event) { ANSWER_WITH_STREAMS(destroy_event(event)); }

static hipError_t record(Event *event, Stream *stream) {
    if (!event || !stream || event->device != stream->device) return hipErrorInvalidHandle;
    let_go(event->mark);
    event->mark = mark_end(stream);
    return hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t handle) {
    ANSWER_WITH_STREAMS(record(event, find(handle)));
}

static hipError_t query_event(const Event *event) {
    if (!event) return hipErrorInvalidHandle;
    return event->mark && !event->mark->passed ? hipErrorNotReady : hipSuccess;
}

hipError_t hipEventQuery(hipEvent_t event) { ANSWER_WITH_STREAMS(query_event(event)); }

static hipError_t wait_event(Stream *stream, Event *event) {
    if (!event || !stream) return hipErrorInvalidHandle;
    if (query_event(event) == hipSuccess) return hipSuccess;
    event->mark->holders++;
    return push(stream, (Work){.kind = AWAIT, .mark = event->mark});
}

hipError_t hipStreamWaitEvent(hipStream_t handle, hipEvent_t event, unsigned flags) {
    ANSWER_WITH_STREAMS(flags ? hipErrorInvalidValue : wait_event(find(handle), event));
}
