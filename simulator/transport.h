/* A model of TCP, for flows and control connections: Reno's window with ECN, and selective repeat. Its frames have
 * TCP's size and ports, so the switches hash, spray and mark them as they would the kernel's. There is no handshake,
 * and both ends share one record, in which each reads only what its own side could know. */
#pragma once
#include "cables.h"

#define SEGMENT_HEADERS 66 /* With room for the timestamp option that Linux sends. */
#define CONNECTION_AT 42   /* The acknowledgement field names the connection, and the option holds these two: */
#define RECEIVED_BELOW_AT 56
#define ATTEMPT_AT 60
#define ECN_CAPABLE 2
#define FIRST_WINDOW_BYTES 14600
#define CARD_BYTES 65536 /* Of all its connections, that a host lets wait in its card. */
#define THIN_SEGMENTS 4  /* As under Linux's TCP_THIN_LINEAR_TIMEOUTS, a control connection with fewer out */
#define LINEAR_TIMEOUTS 6 /* does not back off for so many. */
#define FIRST_DETOUR_DSCP 4
#define LONGEST_BACKOFF_PS (PS_A_SECOND * 2 / 5)

typedef struct Piece {
    struct Piece *next;
    const u8 *source;
    u8 *target;
    u64 length, sent, missing, name, ready_ps;
} Piece;

typedef struct {
    u64 sent_ps, first_sent_ps, offset;
    Piece *piece; /* NULL once it has been received. */
    u32 length;
    u8 attempt, acknowledged, lost;
} Segment;

struct Connection {
    Connection *next_ready;
    u32 number, source, target;
    u16 source_port, target_port;
    u8 tos, ready, closed, timeouts;
    Piece *first, *last, *unsent;
    Segment *segments;
    u32 room, lowest, next, received_below, calm_from, flying, lost;
    double window, threshold;
    u64 round_trip_ps, deviation_ps, heard_ps, timer_ps, resent;
    u64 sampled_ps, samples; /* The sum and the number of the round trips since the last feedback. */
    /* As in detours.py, the sender takes the next DSCP after so many timeouts, and the receiver on a copy. 0 is never. */
    u8 moves_after, detour, answer_detour;
    u64 delivered, marked, reported_resent;
};

INLINE Segment *segment(const Connection *c, u32 number) { return c->segments + (number & (c->room - 1)); }

INLINE int may_send(const Connection *c) { return !c->closed && (c->lost || c->unsent) && c->flying < c->window; }

static u64 timeout_ps(const Connection *c) {
    u64 base_ps = 2 * c->round_trip_ps + 4 * c->deviation_ps;
    u64 linear = c->moves_after == 1 && c->next - c->lowest < THIN_SEGMENTS ? least(c->timeouts, LINEAR_TIMEOUTS) : 0;
    return most(base_ps, least(LONGEST_BACKOFF_PS, base_ps << least(c->timeouts - linear, 20)));
}

INLINE u8 next_detour(u8 tos) { return (u8)(tos + 4) > 4 ? tos + 4 : FIRST_DETOUR_DSCP << 2; }

static void arm_timer(Network *network, Connection *c) {
    u64 due_ps = c->heard_ps + timeout_ps(c);
    if (c->lowest != c->next && due_ps < c->timer_ps)
        schedule(&network->events, c->timer_ps = most(due_ps, network->now_ps), RESEND_TIMER, c->source, 0, c);
}

static Frame *tcp_frame(Network *network, const Connection *c, u32 number, u32 length, u8 flags, u8 attempt) {
    const Node *from = network->nodes + (length ? c->source : c->target), *to = network->nodes + (length ? c->target : c->source);
    u8 tos = c->tos | (length ? c->detour | ECN_CAPABLE : c->answer_detour);
    Frame *frame = host_frame(from, SEGMENT_HEADERS + length, TCP, tos, to->address,
                              length ? c->source_port : c->target_port, length ? c->target_port : c->source_port);
    memset(frame->bytes + TCP_WORDS, 0, SEGMENT_HEADERS - TCP_WORDS);
    put32(frame->bytes + TCP_SEQUENCE, number), put32(frame->bytes + CONNECTION_AT, c->number);
    put32(frame->bytes + TCP_WORDS, 8u << 28 | flags << 16 | 0xFFFF), put16(frame->bytes + TCP_END, 0xFD0C);
    put32(frame->bytes + RECEIVED_BELOW_AT, length ? 0 : c->received_below), frame->bytes[ATTEMPT_AT] = attempt;
    return frame;
}

static Segment *new_segment(Connection *c, u32 most_bytes) {
    if (c->next - c->lowest == c->room) {
        Connection old = *c;
        c->segments = must(malloc((c->room = most(4, 2 * c->room)) * sizeof(Segment)));
        for (u32 number = c->lowest; number != c->next; number++) *segment(c, number) = *segment(&old, number);
        free(old.segments);
    }
    Piece *piece = c->unsent;
    Segment *made = segment(c, c->next++);
    *made = (Segment){.offset = piece->sent, .piece = piece, .length = least(most_bytes, piece->length - piece->sent)};
    if ((piece->sent += made->length) == piece->length) c->unsent = piece->next;
    return made;
}

static u64 send_segment(Network *network, Node *host, Connection *c) {
    u32 number = c->lost ? c->lowest : c->next;
    if (c->lost) {
        while (!segment(c, number)->lost) number++;
        segment(c, number)->lost = 0, segment(c, number)->attempt++, c->lost--, c->resent++;
    } else {
        new_segment(c, host->mtu + IP - SEGMENT_HEADERS);
    }
    Segment *sent = segment(c, number);
    Frame *frame = tcp_frame(network, c, number, sent->length, ACK, sent->attempt);
    if (sent->piece) /* Otherwise its memory may be gone, and the receiver will not look. */
        memcpy(frame->bytes + SEGMENT_HEADERS, sent->piece->source + sent->offset, sent->length);
    else
        memset(frame->bytes + SEGMENT_HEADERS, 0, sent->length);
    sent->sent_ps = host_transmit(network, host, frame, most(network->now_ps, sent->piece ? sent->piece->ready_ps : 0));
    if (!sent->attempt) sent->first_sent_ps = sent->sent_ps;
    c->heard_ps = most(c->heard_ps, sent->sent_ps), c->flying++;
    arm_timer(network, c);
    return sent->sent_ps;
}

static void make_ready(Node *host, Connection *c) {
    if (c->ready || !may_send(c)) return;
    c->ready = 1, c->next_ready = NULL;
    host->last_ready = *(host->first_ready ? &host->last_ready->next_ready : &host->first_ready) = c;
}

static void feed_card(Network *network, u32 node) {
    Node *host = network->nodes + node;
    while (host->first_ready && !host->card_waits) {
        u64 *leaves_ps = host->leaves_ps + host->segments % least(CARD_FRAMES, CARD_BYTES / host->mtu);
        if ((host->card_waits = *leaves_ps > network->now_ps)) return schedule(&network->events, *leaves_ps, CARD_READY, node, 0, NULL);
        Connection *c = host->first_ready;
        host->first_ready = c->next_ready, c->ready = 0;
        if (may_send(c)) *leaves_ps = send_segment(network, host, c), host->segments++;
        make_ready(host, c);
    }
}

static void go_on(Network *network, Connection *c) {
    make_ready(network->nodes + c->source, c);
    feed_card(network, c->source);
    arm_timer(network, c);
}

static void slow_down(Connection *c, u32 number) {
    if ((int)(number - c->calm_from) < 0) return;
    c->window = c->threshold = c->window > 4 ? c->window / 2 : 2;
    c->calm_from = c->next;
}

static void declare_lost(Connection *c, Segment *sent) {
    if (!sent->acknowledged && !sent->lost) sent->lost = 1, c->lost++, c->flying--;
}

static void acknowledge(Connection *c, Segment *sent, int grows) {
    if (sent->acknowledged) return;
    if (grows) c->window += c->window < c->threshold ? 1 : 1 / c->window;
    *(sent->lost ? &c->lost : &c->flying) -= 1;
    sent->acknowledged = 1, sent->lost = 0, c->delivered++;
}

static void take_acknowledgement(Network *network, Connection *c, const u8 *frame) {
    u32 number = get32(frame + TCP_SEQUENCE), below = get32(frame + RECEIVED_BELOW_AT);
    if (number - c->lowest >= c->next - c->lowest) return;
    Segment *sent = segment(c, number);
    /* As with TCP's timestamps, an original that was only late still gives a sample, or a short timer would never grow. */
    u64 now_ps = network->now_ps, left_ps = frame[ATTEMPT_AT] ? sent->sent_ps : sent->first_sent_ps;
    u64 sample_ps = !frame[ATTEMPT_AT] || frame[ATTEMPT_AT] == sent->attempt ? now_ps - left_ps : 0;
    int marked = frame[TCP_FLAGS] & ECE, grows = !marked && 2 * c->flying >= c->window && (int)(number - c->calm_from) >= 0;
    if (marked) slow_down(c, number), c->marked += !sent->acknowledged;
    acknowledge(c, sent, grows);
    while ((int)(below - c->lowest) > 0 || (c->lowest != c->next && segment(c, c->lowest)->acknowledged))
        acknowledge(c, segment(c, c->lowest++), grows);
    if (sample_ps) {
        c->deviation_ps += (llabs((i64)(sample_ps - c->round_trip_ps)) - (i64)c->deviation_ps) / 4;
        c->round_trip_ps += (i64)(sample_ps - c->round_trip_ps) / 8;
        c->sampled_ps += sample_ps, c->samples++;
        /* What left well before this one is lost. Spraying reorders more, and is given longer. */
        u64 patience_ps = c->tos ? c->round_trip_ps : c->round_trip_ps / 4;
        for (u32 earlier = c->lowest; (int)(number - earlier) > 0; earlier++) {
            Segment *other = segment(c, earlier);
            if (!other->acknowledged && !other->lost && other->sent_ps + patience_ps < left_ps)
                declare_lost(c, other), slow_down(c, earlier);
        }
    }
    c->heard_ps = most(c->heard_ps, now_ps), c->timeouts = 0;
    go_on(network, c);
}

/* The first timeout is a probe, since one lost frame at the end of a message says little. */
static void take_timer(Network *network, Connection *c) {
    if (c->closed || network->now_ps != c->timer_ps) return;
    c->timer_ps = NEVER;
    if (c->lowest != c->next && network->now_ps >= c->heard_ps + timeout_ps(c)) {
        slow_down(c, c->next);
        for (u32 number = c->lowest; number != c->next; number++) declare_lost(c, segment(c, number));
        if (c->timeouts) c->window = 1;
        c->timeouts += c->timeouts < UINT8_MAX, c->heard_ps = network->now_ps;
        if (c->moves_after && c->timeouts >= c->moves_after) c->detour = next_detour(c->detour);
    }
    go_on(network, c);
}

static void take_segment(Network *network, Connection *c, const Frame *frame) {
    u32 number = get32(frame->bytes + TCP_SEQUENCE);
    Segment *sent = number - c->lowest < c->next - c->lowest ? segment(c, number) : NULL;
    if (sent && sent->piece) {
        memcpy(sent->piece->target + sent->offset, frame->bytes + SEGMENT_HEADERS, sent->length);
        sent->piece->missing -= sent->length, sent->piece = NULL;
    } else if (c->moves_after) {
        c->answer_detour = next_detour(c->answer_detour);
    }
    if ((int)(c->lowest - c->received_below) > 0) c->received_below = c->lowest;
    while (c->received_below != c->next && !segment(c, c->received_below)->piece) c->received_below++;
    for (Piece *piece; (piece = c->first) && !piece->missing; free(piece)) {
        if (network->delivered_count == network->delivered_room)
            network->delivered = must(realloc(network->delivered, 8 * (network->delivered_room = 2 * network->delivered_room + 64)));
        network->delivered[network->delivered_count++] = piece->name, c->first = piece->next;
    }
    u8 flags = ACK | ((frame->bytes[IP + 1] & 3) == 3 ? ECE : 0);
    Frame *answer = tcp_frame(network, c, number, 0, flags, frame->bytes[ATTEMPT_AT]);
    host_transmit(network, network->nodes + c->target, answer, network->now_ps);
}

static void take_tcp(Network *network, const Frame *frame) {
    u32 number = frame->length < SEGMENT_HEADERS ? UINT32_MAX : get32(frame->bytes + CONNECTION_AT);
    Connection *c = number < network->connection_count ? network->connections[number] : NULL;
    if (!c || c->closed) return;
    if (frame->length == SEGMENT_HEADERS)
        take_acknowledgement(network, c, frame->bytes);
    else
        take_segment(network, c, frame);
}

/* `round_trip_ps` is a first guess. */
EXPORT Connection *connection_open(Network *network, u64 source, u64 target, u64 source_port, u64 target_port, u64 tos,
                                   u64 round_trip_ps) {
    Connection *c = must(malloc(sizeof *c));
    u64 window = least(10, most(2, FIRST_WINDOW_BYTES / (network->nodes[source].mtu - 40)));
    *c = (Connection){NULL, network->connection_count, source, target, source_port, target_port, tos, .window = window,
                      .threshold = 1e9, .round_trip_ps = round_trip_ps, .deviation_ps = round_trip_ps / 2, .timer_ps = NEVER};
    if (!(c->number & (c->number - 1)))
        network->connections = must(realloc(network->connections, (2 * c->number + 1) * sizeof c));
    return network->connections[network->connection_count++] = c;
}

/* Both buffers must last until `name` is delivered or the connection is closed. A piece has at least one byte. */
static void connection_send(Network *network, Connection *c, const u8 *source, u8 *target, u64 length, u64 name) {
    Piece *piece = must(malloc(sizeof *piece));
    *piece = (Piece){NULL, source, target, length, 0, length, name, after_host_delay(network, network->nodes + c->source)};
    c->last = *(c->first ? &c->last->next : &c->first) = piece;
    c->unsent = c->unsent ?: piece;
    go_on(network, c);
}

/* Returns how many segments it sent again. The record stays, since events may point to it. */
EXPORT u64 connection_close(Connection *c) {
    for (Piece *piece; (piece = c->first); free(piece)) c->first = piece->next;
    free(c->segments);
    c->segments = NULL, c->unsent = NULL, c->closed = 1;
    return c->resent;
}

EXPORT u64 connection_progress(const Connection *c) { return c->lowest; }
EXPORT u64 connection_detour(const Connection *c) { return c->detour; }
EXPORT void connection_adapt(Connection *c, u64 timeouts) { c->moves_after = timeouts; }

/* Gives the round trip, and the segments delivered, marked and lost since the last call, as a `Detour` does. */
EXPORT void connection_feedback(Connection *c, u64 *out) {
    u64 resent = c->resent - c->reported_resent, delivered = c->detour ? 0 : c->delivered;
    out[0] = delivered && c->samples ? c->sampled_ps / c->samples : 0, out[1] = delivered;
    out[2] = delivered ? c->marked : 0, out[3] = resent + c->delivered - delivered;
    c->delivered = c->marked = c->sampled_ps = c->samples = 0, c->reported_resent = c->resent;
    if (c->lowest == c->next) c->detour = 0;
}
