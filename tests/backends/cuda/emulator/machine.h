// What a kernel that is built for the host may ask of the emulated GPU.

struct Context { int thread, block, blocks, pass; char* shared; };
struct Lane { unsigned word[6]; };

extern "C" {
extern Context context;  // of the thread that is running
void machine_fail(const char* why);
void machine_block_barrier();
void machine_cluster_barrier();
void machine_pause();
long long machine_cycles();
void machine_open(void* box);
void machine_expect(void* box, int bytes);
void machine_send(void* box, char* to, int rank, const void* quad);
void machine_receive(void* box, int parity);
const Lane* machine_warp_exchange(Lane mine);  // what each of the warp's 32 threads gave
}
