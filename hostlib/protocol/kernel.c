/* The codec's three loops for float32, each in one pass, and again for short arrays. kernel.py loads this
 * where it could be built, and codec.py has the same arithmetic in NumPy: both give the same bits. */

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#elif defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define WIRE16(x) __builtin_bswap16(x)
#define WIRE32(x) __builtin_bswap32(x)
#else
#define WIRE16(x) (x)
#define WIRE32(x) (x)
#endif

/* A payload follows its headers, wherever they end. */
typedef uint32_t lane32 __attribute__((aligned(1), may_alias));
typedef uint16_t lane16 __attribute__((aligned(1), may_alias));

/* Adding this to a double below 2^51 rounds it to even, and leaves the integer in the low bits. */
#define ROUNDER 0x1.8p52

static inline uint32_t rounded(double value) {
    uint64_t bits;
    value += ROUNDER;
    memcpy(&bits, &value, sizeof bits);
    return (uint32_t)bits;
}

enum { ALL_ZERO = INT16_MIN, NEGATIVE_ZERO = ALL_ZERO, POSITIVE_ZERO, AS_FLOATS = INT16_MAX };

/* Each block's exponent, as it is sent. A block with one above `highest` travels as floats. */
VECTORISED void scan(const int32_t *restrict values, int64_t count, int64_t block, int64_t highest, lane16 *restrict out) {
    for (; count > 0; count -= block, values += block) {
        int64_t length = count < block ? count : block;
        int32_t most = 0;
        for (int64_t i = 0; i < length; i++) {
            int32_t magnitude = values[i] & INT32_MAX;
            most = magnitude > most ? magnitude : most;
        }
        float largest;
        int exponent;
        memcpy(&largest, &most, sizeof most);
        frexpf(largest, &exponent);
        *out++ = WIRE16((uint16_t)(!isfinite(largest) || exponent > highest ? AS_FLOATS : largest ? exponent : ALL_ZERO));
    }
}

/* Rows of `lanes` lanes lie `stride` bytes apart, with one exponent each. Lanes past `count` hold zero. */
VECTORISED void encode(const float *restrict values, int64_t count, uint8_t *restrict row, int64_t stride,
                       int64_t lanes, int64_t lane_bits, const int32_t *exponents, int64_t fraction_bits) {
    uint32_t bias = UINT32_C(1) << fraction_bits;
    for (; count > 0; count -= lanes, values += lanes, row += stride) {
        int64_t length = count < lanes ? count : lanes, i;
        double scale = ldexp(1, fraction_bits - *exponents++);
        if (lane_bits == 32) {
            lane32 *out = (lane32 *)row;
            for (i = 0; i < length; i++) out[i] = WIRE32(rounded(values[i] * scale) + bias);
            for (; i < lanes; i++) out[i] = WIRE32(bias);
        } else {
            lane16 *out = (lane16 *)row;
            for (i = 0; i < length; i++) out[i] = WIRE16((uint16_t)(rounded(values[i] * scale) + bias));
            for (; i < lanes; i++) out[i] = WIRE16((uint16_t)bias);
        }
    }
}

/* A power of two divides exactly, so it is folded into the scale. */
#define DECODE(sum, scale)                                                               \
    if (divisor & (divisor - 1))                                                         \
        for (int64_t i = 0; i < length; i++) values[i] = (sum) / (double)divisor * scale; \
    else                                                                                 \
        for (int64_t i = 0; i < length; i++) values[i] = (float)(sum) * (scale / divisor);

VECTORISED void decode(float *restrict values, int64_t count, const uint8_t *restrict row, int64_t stride,
                       int64_t lanes, int64_t lane_bits, const int32_t *exponents, int64_t fraction_bits,
                       int64_t ranks, int64_t divisor) {
    uint32_t bias = (uint32_t)ranks << fraction_bits;
    for (; count > 0; count -= lanes, values += lanes, row += stride) {
        int64_t length = count < lanes ? count : lanes;
        double scale = ldexp(1, *exponents++ - fraction_bits);
        if (lane_bits == 32) {
            DECODE((int32_t)(WIRE32(((const lane32 *)row)[i]) - bias), scale)
        } else {
            DECODE((int16_t)(WIRE16(((const lane16 *)row)[i]) - bias), scale)
        }
    }
}

/* In a short array each value has its own exponent. These take them as they are sent, and code one row. */

static inline double two_to(int64_t power) {
    uint64_t bits = (uint64_t)(1023 + power) << 52;
    return *(double *)memcpy(&(double){0}, &bits, sizeof bits);
}

/* Those of the zeros are beyond a double's range, and any other scales a zero as well. */
static inline int64_t exponent_of(uint16_t sent) {
    int16_t exponent = (int16_t)WIRE16(sent);
    return exponent > POSITIVE_ZERO ? exponent : 0;
}

VECTORISED void scan_each(const float *restrict values, int64_t count, int64_t highest, lane16 *restrict out) {
    for (int64_t i = 0; i < count; i++) {
        double wide = values[i]; /* A subnormal float is a normal double. */
        uint64_t bits;
        memcpy(&bits, &wide, sizeof bits);
        int64_t biased = bits >> 52 & 0x7ff, zero = POSITIVE_ZERO - (int64_t)(bits >> 63);
        out[i] = WIRE16((uint16_t)(biased - 1022 > highest ? AS_FLOATS : biased ? biased - 1022 : zero));
    }
}

VECTORISED void encode_each(const float *restrict values, int64_t count, uint8_t *restrict row, int64_t lanes,
                            int64_t lane_bits, const lane16 *exponents, int64_t fraction_bits, int64_t ranks) {
    uint32_t bias = UINT32_C(1) << fraction_bits;
    int64_t i = 0;
#define SCALED ((float)(values[i] * two_to(fraction_bits - exponent_of(exponents[i]))))
    if (lane_bits == 32) {
        lane32 *out = (lane32 *)row;
        if (ranks == 2) /* A pair rounds to odd. */
            for (; i < count; i++) out[i] = WIRE32((rounded(floorf(SCALED)) | (floorf(SCALED) != SCALED)) + bias);
        for (; i < count; i++) out[i] = WIRE32(rounded(SCALED) + bias);
        for (; i < lanes; i++) out[i] = WIRE32(bias);
    } else {
        lane16 *out = (lane16 *)row;
        for (; i < count; i++) out[i] = WIRE16((uint16_t)(rounded(SCALED) + bias));
        for (; i < lanes; i++) out[i] = WIRE16((uint16_t)bias);
    }
}

VECTORISED void decode_each(float *restrict values, int64_t length, const uint8_t *restrict row, int64_t lane_bits,
                            const lane16 *exponents, int64_t fraction_bits, int64_t ranks, int64_t divisor) {
    uint32_t bias = (uint32_t)ranks << fraction_bits;
#define SCALE two_to(exponent_of(exponents[i]) - fraction_bits)
    if (lane_bits == 32) {
        DECODE((int32_t)(WIRE32(((const lane32 *)row)[i]) - bias), SCALE)
    } else {
        DECODE((int16_t)(WIRE16(((const lane16 *)row)[i]) - bias), SCALE)
    }
    for (int64_t i = 0; i < length; i++) values[i] = (int16_t)WIRE16(exponents[i]) == NEGATIVE_ZERO ? -0.0f : values[i];
}
