/* A worker's fragments, as C sees them. fragments.py owns this memory, and has the same fields. */
#pragma once
#define _GNU_SOURCE
#include <stdint.h>

enum { PEERS_BYTES = 34, HEADER_BYTES = 52, WORD_BYTES = 256 };
enum { TABLES = 3 }; /* A rank's: one for each of its workers. */

typedef struct {
    uint64_t awaited;        /* The fragment's number plus one, until its result has landed. */
    uint8_t *source, *target; /* Of the gradient's payload and the result's. NULL for a packet that has none. */
    uint8_t *given;           /* What the owner of a copy answers with. */
    const uint16_t *each;     /* In a short array, each value's exponent, in place of `exponent`. */
    uint32_t length;          /* The bytes at `source`, `target` and `given`. */
    uint32_t turn;            /* Picks the path. */
    int32_t exponent;
    uint16_t owner, ranks, divisor;
    uint8_t words, mode;
    uint8_t lane_bits, fraction_bits; /* With 0 bits the payload is copied. Otherwise there are float32 values. */
} Place;

typedef struct {
    Place *places;
    uint64_t place_count;
    uint64_t sent_below; /* Later fragments may have places, but cannot have been answered. */
    uint64_t *landed, landed_count;
    uint64_t *owned, owned_count; /* Likewise for this rank's own fragments, which it may finish before it sends. */
    uint64_t *noted, noted_count; /* Of both, the marked or resent: fragment, mark and attempt. */
    uint64_t prefix_bytes, rank;  /* Between ranks a packet has a prefix. */
    uint8_t header[PEERS_BYTES + HEADER_BYTES];
} FragmentTable;

/* Where one owner's packets go, and the socket or the source port of each path. */
typedef struct {
    uint32_t address, port, path_count;
    int32_t *paths;
} Destination;

static inline Place *place_of(const FragmentTable *table, uint64_t fragment) { return table->places + fragment % table->place_count; }

static inline int is_own(const FragmentTable *table, const Place *place) { return table->prefix_bytes && place->owner == table->rank; }

/* A rank's own fragments may be answered, and their places taken, before a run with them is sent. */
static inline int travels(const FragmentTable *table, uint64_t fragment) {
    const Place *place = place_of(table, fragment);
    return place->awaited == fragment + 1 && !is_own(table, place);
}

static inline uint64_t gradient_bytes(const FragmentTable *table, const Place *place) {
    return table->prefix_bytes + HEADER_BYTES + (place->source ? place->words * WORD_BYTES : 0);
}

void write_gradient(const FragmentTable *table, uint64_t fragment, uint8_t *packet);
uint64_t finish(FragmentTable *table, uint8_t *packet, uint64_t size);
uint64_t write_answer(const FragmentTable *table, const uint8_t *result, int alone, uint8_t *packet);
int land(FragmentTable *table, const uint8_t *packet, uint64_t size);
