/* Makes a gradient from its array as it is sent, and puts a result into the array as it arrives, so that each value
 * is touched once. fragments.py does the same in Python where this was not built. */

#include "fragments.h"
#include <endian.h>
#include <string.h>

enum { KIND = 1, TENANT = 2, WORDS = 3, MARKED = 4, ATTEMPT = 5, MODE = 6, RUN = 8, FRAGMENT = 12, BITMAP = 20 };
enum { RESULT = 2, REPLY = 3, BITMAP_BYTES = 32, MAX_WORDS = 32 };

void encode(const float *, int64_t, uint8_t *, int64_t, int64_t, int64_t, const int32_t *, int64_t);
void decode(float *, int64_t, const uint8_t *, int64_t, int64_t, int64_t, const int32_t *, int64_t, int64_t, int64_t);
void encode_each(const float *, int64_t, uint8_t *, int64_t, int64_t, const uint16_t *, int64_t, int64_t);
void decode_each(float *, int64_t, const uint8_t *, int64_t, const uint16_t *, int64_t, int64_t, int64_t);

static uint64_t get64(const uint8_t *at) { return be64toh(*(uint64_t *)memcpy(&(uint64_t){0}, at, 8)); }
static void put64(uint8_t *at, uint64_t value) { memcpy(at, &(uint64_t){htobe64(value)}, 8); }

static int64_t lanes(const Place *place) { return place->words * WORD_BYTES * 8 / place->lane_bits; }

void write_gradient(const FragmentTable *table, uint64_t fragment, uint8_t *packet) {
    const Place *place = place_of(table, fragment);
    uint8_t *header = packet + table->prefix_bytes, *payload = header + HEADER_BYTES;
    memcpy(packet, table->header, payload - packet);
    if (table->prefix_bytes) header[-1 - place->owner / 8] ^= 1 << place->owner % 8;
    put64(header + FRAGMENT, fragment);
    if (!place->source) return;
    header[WORDS] = place->words, header[MODE] = place->mode;
    if (place->each)
        encode_each((float *)place->source, place->length / 4, payload, lanes(place), place->lane_bits, place->each,
                    place->fraction_bits, place->ranks);
    else if (place->lane_bits)
        encode((float *)place->source, place->length / 4, payload, 0, lanes(place), place->lane_bits, &place->exponent,
               place->fraction_bits);
    else
        memcpy(payload, place->source, place->length);
}

/* Returns whether it was a result that this table awaited. */
int land(FragmentTable *table, const uint8_t *packet, uint64_t size) {
    const uint8_t *header = packet + table->prefix_bytes, *own = table->header + table->prefix_bytes;
    if (size < table->prefix_bytes + HEADER_BYTES || packet[0] != table->header[0] || header[0] != own[0]) return 0;
    if (header[KIND] != RESULT && header[KIND] != REPLY) return 0;
    if (header[TENANT] != own[TENANT] || memcmp(header + RUN, own + RUN, FRAGMENT - RUN)) return 0;
    uint64_t fragment = get64(header + FRAGMENT);
    Place *place = place_of(table, fragment);
    uint64_t words = place->target ? place->words : 0;
    if (place->awaited != fragment + 1 || (fragment >= table->sent_below && !is_own(table, place))) return 0;
    if (header[WORDS] != words || size != table->prefix_bytes + HEADER_BYTES + words * WORD_BYTES) return 0;
    if (words && place->each)
        decode_each((float *)place->target, place->length / 4, header + HEADER_BYTES, place->lane_bits, place->each,
                    place->fraction_bits, place->ranks, place->divisor);
    else if (words && place->lane_bits)
        decode((float *)place->target, place->length / 4, header + HEADER_BYTES, 0, lanes(place), place->lane_bits,
               &place->exponent, place->fraction_bits, place->ranks, place->divisor);
    else if (words)
        memcpy(place->target, header + HEADER_BYTES, place->length);
    place->awaited = 0;
    *(is_own(table, place) ? table->owned + table->owned_count++ : table->landed + table->landed_count++) = fragment;
    if (header[MARKED] || header[ATTEMPT]) {
        uint64_t *note = table->noted + 3 * table->noted_count++;
        note[0] = fragment, note[1] = header[MARKED], note[2] = header[ATTEMPT];
    }
    return 1;
}

/* If the packet is all other ranks' sum of a fragment that this one owns, this makes it the result,
 * lands it, and returns the fragment's number. Otherwise it returns 0, and merging.py must take the packet. */
uint64_t finish(FragmentTable *table, uint8_t *packet, uint64_t size) {
    if (size < PEERS_BYTES + HEADER_BYTES) return 0;
    uint8_t own[PEERS_BYTES + HEADER_BYTES + MAX_WORDS * WORD_BYTES], *header = packet + PEERS_BYTES;
    uint64_t fragment = get64(header + FRAGMENT);
    const Place *place = place_of(table, fragment);
    if (place->awaited != fragment + 1 || !is_own(table, place)) return 0;
    if (place->mode || size != gradient_bytes(table, place) || header[ATTEMPT] || header[MODE]) return 0;
    write_gradient(table, fragment, own);
    if (memcmp(packet, own, PEERS_BYTES + MARKED) || memcmp(header + RUN, own + PEERS_BYTES + RUN, FRAGMENT - RUN)) return 0;
    if (memcmp(header + BITMAP, own + PEERS_BYTES - BITMAP_BYTES, BITMAP_BYTES)) return 0;
    /* The bitmaps are disjoint and no lane carries into the next, so all can be added 64 bits at a time. */
    for (uint64_t at = PEERS_BYTES + BITMAP; at < size; at += 8) put64(packet + at, get64(packet + at) + get64(own + at));
    header[KIND] = RESULT;
    land(table, packet, size);
    return fragment;
}

/* What the other ranks get of a result of `finish`, unless they share the sum. Returns its size. */
uint64_t write_answer(const FragmentTable *table, const uint8_t *result, int alone, uint8_t *packet) {
    const Place *place = place_of(table, get64(result + PEERS_BYTES + FRAGMENT));
    uint8_t *header = (uint8_t *)memcpy(packet, result, PEERS_BYTES + HEADER_BYTES) + PEERS_BYTES;
    header[KIND] = alone ? REPLY : RESULT, header[WORDS] = place->given ? place->words : 0;
    if (place->given) {
        memcpy(header + HEADER_BYTES, place->given, place->length);
        memset(header + HEADER_BYTES + place->length, 0, place->words * WORD_BYTES - place->length);
    }
    return PEERS_BYTES + HEADER_BYTES + header[WORDS] * WORD_BYTES;
}
