// Lets TCP's acknowledgements overtake data. Behind data they arrive in bunches, so their senders stop and start,
// and links idle. A port with no entry has one queue for all: BMv2 drops a packet whose queue it lacks.

control Acknowledgements(in metadata_t meta, inout standard_metadata_t std) {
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
        // A connection's start and end keep their place, since a reset that overtook data would destroy it.
        if (meta.tcp_payload_bytes == 0 && (meta.tcp_flags & TCP_ACK_RST_SYN_FIN) == TCP_ACK) {
            acknowledgements.apply();
        }
    }
}
