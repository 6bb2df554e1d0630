// Every size and number of the program. layout.py repeats those that the controller needs.

const bit<9> CPU_PORT = 255;
const bit<32> PORTS = 256;
const bit<32> TENANTS = 128;  // Id 0 is never given out: it marks a free slot.
const bit<32> SLOTS = 2048;
const bit<8> RING_BITS = 10;  // A tenant's ring has 2^RING_BITS records.
const bit<8> CHANNEL_BITS = 8;  // So has each of its channels, for sums that ranks finish.
const bit<8> CHANNELS = 8;
const bit<32> ROUTES = 4096;
const bit<32> SPINES = 16;
const bit<32> PATH_GROUPS = 256;
const bit<64> CROWDED_PART = 4;  // A queue is crowded beyond one part in so many of its buffer.

const bit<16> ETHERTYPE_IPV4 = 0x0800;
const bit<16> ETHERTYPE_PROBE = 0x88B5;
const bit<8> PROTOCOL_TCP = 6;
const bit<8> PROTOCOL_UDP = 17;
const bit<8> TCP_ACK = 0x10;
const bit<8> TCP_ACK_RST_FIN = 0x15;
const bit<6> DSCP_SPRAY = 1;
const bit<2> ECN_CONGESTED = 3;

// A tenant's UDP ports are these plus its id.
const bit<16> GRADIENT_PORT_BASE = 0x5200;
const bit<16> RESULT_PORT_BASE = 0x5300;
const bit<16> PORT_BASE_MASK = 0xFF80;

const bit<8> WIRE_VERSION = 1;
const bit<8> PEERS_MARK = 0x80;  // In the version's place, it begins a peers header.
const bit<8> KIND_GRADIENT = 1;
const bit<8> KIND_RESULT = 2;  // Multicast to every rank.
const bit<8> KIND_REPLY = 3;   // A result again, to one rank that missed it.
const bit<8> MODE_LANES = 0;   // Other modes carry floats, which only the server adds.
const bit<8> BYPASS_ATTEMPT = 4;  // A power of two, so that the parser can test it with a mask.
const bit<8> MAX_WORDS = 32;

const bit<32> ETHERNET_BYTES = 14;
const bit<32> IPV4_BYTES = 20;
const bit<32> UDP_AND_HEADER_BYTES = 60;
const bit<32> PEERS_BYTES = 34;
const bit<32> WORD_BYTES = 256;
const bit<32> SMALL_FRAME_BYTES = 1024;

typedef bit<2048> word_t;
typedef bit<256> bitmap_t;

const bit<2> ROLE_HOST = 1;
const bit<2> ROLE_UPLINK = 2;    // On a leaf, toward a spine.
const bit<2> ROLE_DOWNLINK = 3;  // On a spine, toward a leaf.
