// Chooses one of meta.choices paths or multicast trees.

// Tenants start at different paths, or those in step would all take the same one at once.
bit<32> turn_of(in sum_t sum) {
    return sum.fragment[31:0] + (bit<32>) sum.tenant;
}

control Multipath(in headers_t hdr, inout metadata_t meta, in standard_metadata_t std) {
    register<bit<8>>(2 * PATH_GROUPS) turns;

    apply {
        if (hdr.ipv4.dscp != DSCP_SPRAY) {
            // The salt stands for the pair of leaves. Hosts' addresses stay out, so that a rack's sum takes
            // one path whichever rank's packet carries it, and one list of ports serves a whole rack.
            bit<32> mixed;
            hash(mixed, HashAlgorithm.crc32, 32w0,
                 { meta.salt, hdr.ipv4.protocol, meta.source_port, meta.target_port }, 64w0x100000000);
            // A CRC is linear: without this product, flows that collide would collide under every salt.
            // The DSCP is all that a host can change to move an open TCP connection. Each step of it turns
            // the choice by 0.618 of a round, and so to another one if there are three or more.
            mixed = ((mixed + (bit<32>) hdr.ipv4.dscp) * 0x9E3779B1) >> 16;
            meta.choice = (bit<8>) ((mixed * (bit<32>) meta.choices) >> 16);
        } else if (hdr.sum.isValid()) {
            bit<32> turn = turn_of(hdr.sum);
            hash(meta.choice, HashAlgorithm.identity, 8w0, { turn }, meta.choices);
        } else {
            // Large and small frames take turns apart, or data could fall on one path and its ACKs on another.
            bit<32> index = (bit<32>) meta.group << 1;
            if (std.packet_length > SMALL_FRAME_BYTES) {
                index = index | 1;
            }
            turns.read(meta.choice, index);
            if (meta.choice >= meta.choices) {
                meta.choice = 0;
            }
            turns.write(index, meta.choice + 1);
        }
    }
}
