/* A port's queue and wire: a rate, a buffer, priorities, a delay and loss. It has no clock. The packet thread gives
 * it the wall clock's time and the simulator the virtual one's, in picoseconds. */
#pragma once
#include "frame.h"

#define MAX_PORTS 512
#define PRIORITIES 8
#define DEFAULT_BUFFER_BYTES (512 << 10)
#define LEAST_STEP_BYTES (64 << 10) /* As much as the kernel carries in one buffer. */

/* Settings, then counters. links.py has the same fields, and a lab shares them with its switch through a file. */
typedef struct {
    u64 bit_rate; /* 0 is unshaped. */
    u64 buffer_bytes, delay_ps, arrival_delay_ps, arrival_bit_rate, loss_ppm;
    /* Frames that are queued behind one that leaves may go with it, up to this many bytes, to make one train for the
     * kernel. They count as queued until their proper time. With 0, each leaves when its last bit would arrive. */
    u64 train_bytes;
    u64 stamps_at_enqueue; /* For programs that model this queue from the egress timestamp. */
    u64 depth_bytes, depth_packets, peak_bytes, dropped, lost, sent_bytes, sent_packets;
} PortState;

/* A packet between ingress and egress. */
typedef struct Waiting {
    struct Waiting *next;
    u64 since_ps;
    u32 length, packets_ahead;
    _Alignas(16) u8 packet[];
} Waiting;

typedef struct {
    u64 free_at_ps, train_until_ps, lead_ps, remainder, random;
    u32 packets, last_length, blocked, listed;
    struct {
        Waiting *first, *last;
        u64 bytes;
    } priorities[PRIORITIES];
    u64 bytes;
} Queue;

INLINE u64 sending_ps(const PortState *state, u64 bytes) { return (u128)bytes * 8 * PS_A_SECOND / state->bit_rate; }

/* What has left early with a train, and would otherwise still be waiting. */
INLINE u64 queue_early_bytes(const Queue *queue, const PortState *state, u64 now_ps) {
    if (!state->train_bytes || queue->free_at_ps <= now_ps) return 0;
    u64 bytes = (u128)(queue->free_at_ps - now_ps) * state->bit_rate / (8 * PS_A_SECOND);
    return bytes > queue->last_length ? bytes - queue->last_length : 0;
}

/* Tail drop. Each priority has the whole buffer, as in BMv2, and the frame on the wire takes none of it. */
INLINE int queue_admits(Queue *queue, PortState *state, u32 priority, u32 length, u64 now_ps, u32 *packets_ahead) {
    u64 early = queue_early_bytes(queue, state, now_ps);
    int waits = queue->packets || queue->blocked || queue->free_at_ps > now_ps;
    *packets_ahead = queue->packets + (early ? (early + queue->last_length - 1) / queue->last_length : 0);
    if (!waits) return 1;
    if (queue->priorities[priority].bytes + early + length > (state->buffer_bytes ?: DEFAULT_BUFFER_BYTES))
        return state->dropped++, 0;
    state->peak_bytes = most(state->peak_bytes, queue->bytes + early + length);
    return 1;
}

/* When the next frame may leave, if one is waiting, or `more` bytes that arrive at an empty queue. A long backlog leaves
 * in steps. A short one leaves as soon as the train has room for it all, since no more may come to fill a step. */
INLINE u64 queue_ready_ps(const Queue *queue, const PortState *state, u32 more) {
    if (queue->blocked) return NEVER;
    if (queue->free_at_ps < queue->train_until_ps) return 0;
    u64 bytes = queue->bytes + more, lead_ps = queue->lead_ps;
    if (bytes < state->train_bytes && state->bit_rate) lead_ps = most(lead_ps, sending_ps(state, state->train_bytes - bytes));
    return queue->free_at_ps - least(lead_ps, queue->free_at_ps);
}

INLINE void queue_push(Queue *queue, PortState *state, u32 priority, Waiting *waiting) {
    __typeof__(*queue->priorities) *list = queue->priorities + priority;
    waiting->next = NULL;
    list->last = *(list->first ? &list->last->next : &list->first) = waiting;
    list->bytes += waiting->length;
    state->depth_bytes = queue->bytes += waiting->length, state->depth_packets = ++queue->packets;
}

/* The oldest of the highest priority. */
INLINE Waiting *queue_pop(Queue *queue, PortState *state) {
    __typeof__(*queue->priorities) *list = queue->priorities + PRIORITIES - 1;
    while (!list->first) list--;
    Waiting *waiting = list->first;
    list->first = waiting->next, list->bytes -= waiting->length;
    state->depth_bytes = queue->bytes -= waiting->length, state->depth_packets = --queue->packets;
    return waiting;
}

/* When the first bit of a frame that has waited since `since_ps` goes onto the wire. */
INLINE u64 queue_start_ps(const Queue *queue, const PortState *state, u64 since_ps, u64 now_ps) {
    return state->bit_rate ? most(queue->free_at_ps, since_ps) : now_ps;
}

/* Occupies the wire from `start_ps`, and returns when the frame is due at the far end: NEVER if it is lost. */
INLINE u64 queue_transmit(Queue *queue, PortState *state, u32 length, u64 start_ps, u64 now_ps) {
    u64 end_ps = start_ps, rate = state->bit_rate;
    if (rate) {
        u128 scaled = (u128)length * 8 * PS_A_SECOND + queue->remainder % rate;
        end_ps += scaled / rate, queue->remainder = scaled % rate;
        /* A long train is topped up when half of it is due. Otherwise it would be followed by as long a silence. */
        u64 step_bytes = least(state->train_bytes, most(state->train_bytes / 2, LEAST_STEP_BYTES));
        queue->lead_ps = sending_ps(state, state->train_bytes - step_bytes);
        if (state->train_bytes && start_ps <= now_ps + queue->lead_ps)
            queue->train_until_ps = now_ps + sending_ps(state, state->train_bytes);
    }
    queue->free_at_ps = end_ps, queue->last_length = length ?: 1;
    state->sent_bytes += length, state->sent_packets++;
    if (state->loss_ppm && random_between(&queue->random, 0, 999999) < state->loss_ppm) return state->lost++, NEVER;
    return (state->train_bytes ? least(start_ps, now_ps) : end_ps) + state->delay_ps;
}
