// switchsum's program, the same for leaves and spines. This file only puts the controls in order.

#include <core.p4>
#include <v1model.p4>

#include "sizes.p4"
#include "words.p4"
#include "headers.p4"
#include "counters.p4"
#include "parser.p4"
#include "loss.p4"
#include "arrival.p4"
#include "probes.p4"
#include "isolation.p4"
#include "peers.p4"
#include "multipath.p4"
#include "baselines.p4"
#include "slots.p4"
#include "values.p4"
#include "aggregation.p4"
#include "forwarding.p4"
#include "acknowledgements.p4"
#include "departure.p4"

control Pipeline(inout headers_t hdr, inout metadata_t meta, inout standard_metadata_t std) {
    Arrival() arrival;
    Probes() probes;
    Isolation() isolation;
    Aggregation() aggregation;
    Forwarding() forwarding;
    Acknowledgements() acks;

    apply {
        if (std.ingress_port != CPU_PORT) {
            arrival.apply(hdr, meta, std);
        }
        if (meta.dropped == 0 && hdr.sum.isValid() && !hdr.packet_out.isValid()) {
            isolation.apply(hdr, meta, std);
            if (meta.dropped == 0) {
                hdr.udp.checksum = 0;  // It would not survive summing or marking, and 0 means "none".
                aggregation.apply(hdr, meta, std);
            }
        }
        if (meta.dropped == 0) {
            if (hdr.ipv4.isValid() && !hdr.packet_out.isValid()) {
                forwarding.apply(hdr, meta, std);
                acks.apply(hdr, meta, std);
            } else if (hdr.ethernet.isValid() && hdr.ethernet.ether_type == ETHERTYPE_PROBE) {
                probes.apply(hdr, meta, std);
            } else {
                meta.dropped = 1;
            }
        }
        if (meta.dropped == 1) {
            mark_to_drop(std);
        }
    }
}

V1Switch(Parse(), VerifyIpv4(), Pipeline(), Departure(), UpdateIpv4(), Deparse()) main;
