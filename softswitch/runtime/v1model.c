/* The v1model architecture around the generated parser, controls and deparser, in simple_switch's order: after
 * ingress come digest, clone, resubmit, multicast and unicast; then the port's queue; after egress, clone, drop and
 * recirculate. */

enum { NORMAL, INGRESS_CLONE, EGRESS_CLONE, COALESCED, RECIRCULATED, REPLICATED, RESUBMITTED };

/* One received frame may come round this often, so that a looping program cannot hold the switch. */
#define MAX_PASSES 1024
#define UNSHAPED_BURST 8 /* Frames that leave before the kernel has the chance to push back again. */

/* A packet that waits for another pass: through ingress, or to a clone session's ports. */
typedef struct Pass {
    struct Pass *next;
    const Replicas *replicas;
    Packet packet;
} Pass;

static void start_packet(Packet *P, Frame *frame, u32 port, u8 *bytes, u32 length) {
    memset(P, 0, sizeof *P);
    P->frame = frame, P->arrived_on = port, P->payload = bytes;
    P->payload_bytes = P->received_bytes = P->length = length;
}

/* From here on both must copy a blob before they write to it. */
static void copy_packet(Packet *copy, Packet *P) {
    memset(P->owns, 0, sizeof P->owns);
    *copy = *P;
    copy->asked = (Requests){0};
}

static void keep_only(Switch *S, Packet *copy, Packet *P, u32 field_list, u64 instance_type) {
    memset(copy->b, 0, METADATA_BYTES);
    for (int blob = 0; blob < METADATA_BLOBS; blob++) blob_point(copy, blob, NULL, 0);
    preserve(S, copy, P, field_list);
    set_instance_type(S, copy, instance_type);
}

static Packet *another_pass(Switch *S, Packet *P, const Replicas *replicas) {
    if (++P->frame->passes > MAX_PASSES) {
        S->abandoned[LOOPED]++;
        return NULL;
    }
    Pass *pass = batch_allocate(S->batch, sizeof *pass);
    pass->next = NULL, pass->replicas = replicas;
    *S->last_pass = pass, S->last_pass = &pass->next;
    return &pass->packet;
}

static void pass_again(Switch *S, Packet *P, u8 *bytes, u32 length, u32 field_list, u64 instance_type) {
    Packet *copy = another_pass(S, P, NULL);
    if (!copy) return;
    start_packet(copy, P->frame, P->arrived_on, bytes, length);
    keep_only(S, copy, P, field_list, instance_type);
    set_packet_length(S, copy, length);
}

static const Replicas *clone_session(Switch *S, Packet *P) {
    return P->asked.clone ? S->replicas[MULTICAST_GROUPS + P->asked.clone_session] : NULL;
}

static void run_egress(Switch *S, Packet *P, u32 port, u64 since_ps, u32 packets_ahead) {
    Queue *queue = S->queues + port;
    PortState *state = S->ports + port;
    u64 start_ps = queue_start_ps(queue, state, since_ps, S->now_ps);
    set_enq_timestamp(S, P, since_ps / PS_A_US);
    set_enq_qdepth(S, P, packets_ahead);
    set_deq_timedelta(S, P, start_ps / PS_A_US - since_ps / PS_A_US);
    set_deq_qdepth(S, P, queue->packets);
    set_qid(S, P, get_priority(P) % PRIORITIES);
    set_egress_global_timestamp(S, P, (state->stamps_at_enqueue ? since_ps : start_ps) / PS_A_US);
    set_egress_port(S, P, port);
    set_egress_spec(S, P, S->drop_port + 1);
    set_packet_length(S, P, P->length);
    S->random = &S->streams[port][1];
    egress(S, P);
    if (P->asked.abandoned) {
        S->abandoned[P->asked.abandoned]++;
        return;
    }
    const Replicas *session = clone_session(S, P);
    Packet *clone = session ? another_pass(S, P, session) : NULL;
    if (clone) {
        copy_packet(clone, P);
        keep_only(S, clone, P, P->asked.clone_fields, EGRESS_CLONE);
    }
    if (get_egress_spec(P) == S->drop_port) return;

    Batch *batch = S->batch;
    batch_begin(batch, port);
    deparse(S, P);
    if (P->asked.truncate) batch_truncate(batch, P->asked.longest);
    Output *output = batch->outputs + batch->output_count - 1;
    int ends_alike = P->payload + P->payload_bytes == P->frame->bytes + P->frame->length && !P->asked.truncate;
    if (ends_alike && P->payload_bytes >= P->frame->tail.bytes) output->tail = P->frame->tail; /* Unparsed, so unchanged. */
    if (P->asked.recirculate) {
        u8 *bytes = frame_allocate(P->frame, output->length);
        batch_gather(batch, output, bytes);
        batch->output_count--;
        pass_again(S, P, bytes, output->length, P->asked.recirculate, RECIRCULATED);
    } else if ((output->due_ps = queue_transmit(queue, state, output->length, start_ps, S->now_ps)) == NEVER) {
        batch->output_count--;
    }
}

static void enqueue(Switch *S, Packet *P, u32 port) {
    u32 priority = get_priority(P) % PRIORITIES, packets_ahead;
    Queue *queue = S->queues + (port %= MAX_PORTS);
    if (!queue_admits(queue, S->ports + port, priority, P->length, S->now_ps, &packets_ahead)) return;
    if (!queue->packets && queue_ready_ps(queue, S->ports + port, P->length) <= S->now_ps)
        return run_egress(S, P, port, S->now_ps, packets_ahead);
    Waiting *waiting = must(malloc(sizeof *waiting + sizeof *P));
    *waiting = (Waiting){.since_ps = S->now_ps, .length = P->length, .packets_ahead = packets_ahead};
    frame_hold(P->frame), memcpy(waiting->packet, P, sizeof *P);
    queue_push(queue, S->ports + port, priority, waiting);
    if (!queue->listed) queue->listed = 1, S->backlogged[S->backlogged_count++] = port;
}

static void replicate(Switch *S, Packet *P, const Replicas *replicas) {
    for (u32 i = 0; replicas && i < replicas->count; i++) {
        Packet copy;
        copy_packet(&copy, P);
        set_egress_rid(S, &copy, replicas->to[i].instance);
        enqueue(S, &copy, replicas->to[i].port);
    }
}

static void run_ingress(Switch *S, Packet *P) {
    u8 *bytes = P->payload;
    u32 length = P->payload_bytes;
    S->random = &S->streams[P->arrived_on % MAX_PORTS][0];
    set_parser_error(S, P, parse(S, P));
    set_checksum_error(S, P, checksum_is_wrong(S, P));
    ingress(S, P);
    if (P->asked.abandoned) {
        S->abandoned[P->asked.abandoned]++;
        return;
    }
    P->asked.exit = 0;
    if (DIGESTS && P->asked.digest) send_digest(S, P, P->asked.digest);
    const Replicas *session = clone_session(S, P);
    P->asked.clone = 0;
    if (NEEDS_ORIGINAL && session) {
        Packet clone;
        start_packet(&clone, P->frame, P->arrived_on, bytes, length);
        set_ingress_port(S, &clone, P->arrived_on);
        parse(S, &clone);
        keep_only(S, &clone, P, P->asked.clone_fields, INGRESS_CLONE);
        replicate(S, &clone, session);
    }
    if (NEEDS_ORIGINAL && P->asked.resubmit) {
        pass_again(S, P, bytes, length, P->asked.resubmit, RESUBMITTED);
    } else if (get_mcast_grp(P)) {
        set_instance_type(S, P, REPLICATED);
        replicate(S, P, S->replicas[get_mcast_grp(P) % MULTICAST_GROUPS]);
    } else if (get_egress_spec(P) != S->drop_port) {
        set_instance_type(S, P, NORMAL);
        enqueue(S, P, get_egress_spec(P));
    }
}

static void begin(Switch *S, Batch *batch, u64 now_ps) {
    lock_take(&S->lock);
    S->batch = batch, S->now_ps = now_ps, S->now_us = now_ps / PS_A_US;
    S->first_pass = NULL, S->last_pass = &S->first_pass;
}

/* Runs the further passes that were asked for, and returns when a queue is next ready. */
static u64 finish(Switch *S) {
    for (Pass *pass = S->first_pass; pass; pass = pass->next) {
        if (pass->replicas)
            replicate(S, &pass->packet, pass->replicas);
        else
            run_ingress(S, &pass->packet);
    }
    u64 next_ps = NEVER;
    for (u32 i = 0; i < S->backlogged_count; i++)
        next_ps = least(next_ps, queue_ready_ps(S->queues + S->backlogged[i], S->ports + S->backlogged[i], 0));
    lock_give(&S->lock);
    return next_ps;
}

static u64 switch_receive(void *program, Batch *batch, u32 port, Frame *frame, u64 now_ps) {
    Switch *S = program;
    Packet packet;
    begin(S, batch, now_ps);
    start_packet(&packet, batch_keep(batch, frame), port, frame->bytes, frame->length);
    set_ingress_port(S, &packet, port);
    set_packet_length(S, &packet, frame->length);
    set_ingress_global_timestamp(S, &packet, S->now_us);
    run_ingress(S, &packet);
    return finish(S);
}

static u64 switch_transmit(void *program, Batch *batch, u64 now_ps) {
    Switch *S = program;
    u32 still = 0;
    begin(S, batch, now_ps);
    for (u32 i = 0; i < S->backlogged_count; i++) {
        u32 port = S->backlogged[i], left = S->ports[port].bit_rate ? UINT32_MAX : UNSHAPED_BURST;
        Queue *queue = S->queues + port;
        while (queue->packets && queue_ready_ps(queue, S->ports + port, 0) <= now_ps && left--) {
            Waiting *waiting = queue_pop(queue, S->ports + port);
            Packet *P = (Packet *)waiting->packet;
            batch_keep(batch, P->frame);
            run_egress(S, P, port, waiting->since_ps, waiting->packets_ahead);
            free(waiting);
        }
        if ((queue->listed = !!queue->packets)) S->backlogged[still++] = port;
    }
    S->backlogged_count = still;
    return finish(S);
}

/* The driver's settings and counters for each port. Returns the queues, whose `blocked` the driver may set. */
static Queue *switch_use_ports(void *program, PortState *ports) {
    Switch *S = program;
    for (u32 port = 0; port < MAX_PORTS; port++) ports[port].depth_bytes = ports[port].depth_packets = 0;
    S->ports = ports;
    return S->queues;
}

static void empty_queues(Switch *S) {
    for (u32 i = 0; i < S->backlogged_count; i++)
        for (Queue *queue = S->queues + S->backlogged[i]; queue->packets;) {
            Waiting *waiting = queue_pop(queue, &(PortState){0});
            frame_release(((Packet *)waiting->packet)->frame), free(waiting);
        }
}
