// Counts the data segments that TCP receives, by the CPU that processes them. It knows nothing of tags.

#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

#define LONGEST_HEADERS 100

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 8192);
	__type(key, __u32);
	__type(value, __u64);
} segments SEC(".maps");

SEC("cgroup_skb/ingress") int witness(struct __sk_buff *packet)
{
	__u32 cpu = bpf_get_smp_processor_id();
	__u64 *count = bpf_map_lookup_elem(&segments, &cpu);

	if (count && packet->len > LONGEST_HEADERS)
		__sync_fetch_and_add(count, packet->gso_segs ?: 1);
	return 1;
}
