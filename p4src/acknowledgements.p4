// Lets TCP's acknowledgements and the tenants' control connections overtake data. Behind data, acknowledgements arrive
// in bunches, so their senders stop and start, and a collective's opening round waits in every queue, both ways.
// A port with no entry has one queue for all: BMv2 drops a packet whose queue it lacks.

control Acknowledgements(in headers_t hdr, in metadata_t meta, inout standard_metadata_t std) {
    @name(".expedite")
    action expedite(bit<3> priority) {
        std.priority = priority;
    }

    @name(".acknowledgements")
    table acknowledgements {
        key = { std.egress_spec: exact @name("port"); }
        actions = { expedite; @defaultonly NoAction; }
        const default_action = NoAction;
        size = PORTS;
    }

    apply {
        // A connection's end keeps its place, since a reset that overtook data would destroy it. So does a SYN,
        // but not its answer: the handshake then takes as long as data will, and TCP sets its timer by it.
        bool bare = meta.tcp_payload_bytes == 0 && (meta.tcp_flags & TCP_ACK_RST_FIN) == TCP_ACK;
        // All of a control connection goes ahead, so it keeps its order.
        bool of_server = (meta.source_port & PORT_BASE_MASK) == GRADIENT_PORT_BASE
                         || (meta.target_port & PORT_BASE_MASK) == GRADIENT_PORT_BASE;
        if (bare || (of_server && hdr.ipv4.protocol == PROTOCOL_TCP)) {
            acknowledgements.apply();
        }
    }
}
