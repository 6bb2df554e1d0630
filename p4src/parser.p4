// The parser, the deparser and the IPv4 checksum.

// One state a bit of the word count: take that header if the bit is set, then go on to the next.
#define PARSE_WORDS(n, next)                                                                  \
    state try##n { transition select(hdr.sum.words) { n &&& n: words##n; default: next; } }  \
    state words##n { packet.extract(hdr.words##n); transition next; }

parser Parse(packet_in packet, out headers_t hdr, inout metadata_t meta, inout standard_metadata_t std) {
    state start {
        transition select(std.ingress_port) {
            CPU_PORT: from_controller;
            default: ethernet;
        }
    }

    state from_controller {
        packet.extract(hdr.packet_out);
        transition ethernet;
    }

    state ethernet {
        packet.extract(hdr.ethernet);
        transition select(hdr.ethernet.ether_type) {
            ETHERTYPE_IPV4: ipv4;
            default: accept;
        }
    }

    state ipv4 {
        packet.extract(hdr.ipv4);
        transition select(hdr.ipv4.offset, hdr.ipv4.protocol) {
            (0, PROTOCOL_TCP): ports;
            (0, PROTOCOL_UDP): ports;
            default: accept;
        }
    }

    state ports {
        packet.extract(hdr.ports);
        meta.source_port = hdr.ports.source;
        meta.target_port = hdr.ports.target;
        transition select(hdr.ipv4.protocol, hdr.ports.target) {
            (PROTOCOL_UDP, GRADIENT_PORT_BASE &&& PORT_BASE_MASK): udp;
            (PROTOCOL_UDP, RESULT_PORT_BASE &&& PORT_BASE_MASK): udp;
            (PROTOCOL_TCP, _): tcp;
            default: accept;
        }
    }

    state tcp {
        transition select(hdr.ipv4.length) {
            40 .. 80: short_tcp;  // From the two bare headers to those with the longest options.
            default: accept;
        }
    }

    state short_tcp {
        bit<80> next = packet.lookahead<bit<80>>();  // Two numbers, the header's length in words, and the flags.
        meta.tcp_flags = next[7:0];
        meta.tcp_payload_bytes = hdr.ipv4.length - (bit<16>) IPV4_BYTES - ((bit<16>) next[15:12] << 2);
        transition accept;
    }

    state udp {
        packet.extract(hdr.udp);
        transition select(packet.lookahead<bit<8>>()) {
            PEERS_MARK: peers;
            default: sum;
        }
    }

    state peers {
        packet.extract(hdr.peers);
        meta.among_peers = 1;
        transition sum;
    }

    // The words stay unparsed in packets that no switch will add, which makes those far cheaper.
    state sum {
        packet.extract(hdr.sum);
        transition select(hdr.sum.kind, hdr.sum.mode, hdr.sum.attempt) {
            (KIND_GRADIENT, MODE_LANES, 0 &&& ~(BYPASS_ATTEMPT - 1)): gradient;
            default: accept;
        }
    }

    state gradient {
        transition select(hdr.sum.words) {
            MAX_WORDS: words32;
            default: try16;
        }
    }

    state words32 {
        packet.extract(hdr.words32);
        transition accept;
    }

    PARSE_WORDS(16, try8)
    PARSE_WORDS(8, try4)
    PARSE_WORDS(4, try2)
    PARSE_WORDS(2, try1)
    PARSE_WORDS(1, accept)
}

control Deparse(packet_out packet, in headers_t hdr) {
    apply {
        packet.emit(hdr);
    }
}

#define IPV4_FIELDS {                                                                          \
    hdr.ipv4.version, hdr.ipv4.ihl, hdr.ipv4.dscp, hdr.ipv4.ecn, hdr.ipv4.length, hdr.ipv4.id, \
    hdr.ipv4.flags, hdr.ipv4.offset, hdr.ipv4.ttl, hdr.ipv4.protocol, hdr.ipv4.source, hdr.ipv4.target }

control VerifyIpv4(inout headers_t hdr, inout metadata_t meta) {
    apply {
        verify_checksum(hdr.ipv4.isValid(), IPV4_FIELDS, hdr.ipv4.checksum, HashAlgorithm.csum16);
    }
}

control UpdateIpv4(inout headers_t hdr, inout metadata_t meta) {
    apply {
        update_checksum(hdr.ipv4.isValid(), IPV4_FIELDS, hdr.ipv4.checksum, HashAlgorithm.csum16);
    }
}
