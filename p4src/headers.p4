// Packet formats, and the metadata that the controls hand to one another.

@controller_header("packet_out")
header packet_out_t {
    bit<16> port;
    bit<16> group;  // When not 0, a multicast group to use in place of the port.
}

@controller_header("packet_in")
header packet_in_t {
    bit<16> port;
}

header ethernet_t {
    bit<48> target;
    bit<48> source;
    bit<16> ether_type;
}

header ipv4_t {
    bit<4> version;
    bit<4> ihl;
    bit<6> dscp;
    bit<2> ecn;
    bit<16> length;
    bit<16> id;
    bit<3> flags;
    bit<13> offset;
    bit<8> ttl;
    bit<8> protocol;
    bit<16> checksum;
    bit<32> source;
    bit<32> target;
}

// The first four bytes of both TCP and UDP.
header ports_t {
    bit<16> source;
    bit<16> target;
}

header udp_rest_t {
    bit<16> length;
    bit<16> checksum;
}

// Comes before the sum's header when a rank finishes the fragment in the server's place.
header peers_t {
    bit<8> mark;
    bit<8> channel;  // Which ring remembers the fragment. With CHANNELS or more, it goes around the slots.
    bitmap_t ranks;  // Those that send this fragment, or that its result is for.
}

header sum_t {
    bit<8> version;
    bit<8> kind;
    bit<8> tenant;
    bit<8> words;
    bit<8> marked;
    bit<8> attempt;  // 0 in an original, then one more in each resend.
    bit<8> mode;
    bit<8> tree;     // Set by the server's leaf, for the spines.
    bit<32> run;
    bit<64> fragment;
    bitmap_t bitmap;  // The ranks whose values this packet holds.
}

#define WORDS_MEMBER(n) words##n##_t words##n;

struct headers_t {
    packet_out_t packet_out;
    packet_in_t packet_in;
    ethernet_t ethernet;
    ipv4_t ipv4;
    ports_t ports;
    udp_rest_t udp;
    peers_t peers;
    sum_t sum;
    EACH_HEADER(WORDS_MEMBER)
}

struct metadata_t {
    bit<2> role;  // Of the port that the packet came in on.
    bit<1> dropped;
    bit<1> among_peers;
    bit<16> source_port;  // Both are 0 unless the packet is TCP or UDP.
    bit<16> target_port;
    bit<8> tcp_flags;  // Both are 0 unless the packet is TCP, and short enough to have no payload.
    bit<16> tcp_payload_bytes;
    bit<8> choices;  // How many paths or trees there are to choose from,
    bit<32> salt;    // what to salt the hash with,
    bit<8> choice;   // and which one was chosen.
    bit<8> group;    // The paths to one other leaf.
}

#define PACKET_TAG (hdr.sum.tenant ++ hdr.sum.run ++ hdr.sum.fragment)
