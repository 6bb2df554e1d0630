// What the designs that switchsum is compared with do differently. A tenant with no entry here gets neither.

control Baseline(in headers_t hdr, out bool keeps_slot, out bitmap_t everyone, out bit<8> tree_count) {
    // ATP: a slot is freed when the server's result passes, and not when its sum leaves.
    @name(".keep_until_result")
    action keep_until_result() {
        keeps_slot = true;
    }

    // SwitchML: the server's leaf multicasts a whole sum itself.
    @name(".answer_here")
    action answer_here(bitmap_t bitmap, bit<8> trees) {
        everyone = bitmap;
        tree_count = trees;
    }

    @name(".baselines")
    table baselines {
        key = { hdr.sum.tenant: exact @name("tenant"); }
        actions = { keep_until_result; answer_here; @defaultonly NoAction; }
        const default_action = NoAction;
        size = TENANTS;
    }

    apply {
        keeps_slot = false;
        everyone = 0;
        tree_count = 0;
        baselines.apply();
    }
}

// Makes a gradient the result that the server would have sent.
control TurnAround(inout headers_t hdr, inout metadata_t meta, in bit<8> tree_count) {
    apply {
        hdr.sum.kind = KIND_RESULT;
        hdr.ports.target = RESULT_PORT_BASE + (bit<16>) hdr.sum.tenant;
        hdr.ipv4.source = hdr.ipv4.target;  // A host drops what comes from its own address.
        meta.role = ROLE_HOST;
        bit<32> turn = turn_of(hdr.sum);
        hash(meta.choice, HashAlgorithm.identity, 8w0, { turn }, tree_count);
    }
}
