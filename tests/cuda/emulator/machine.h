// What a kernel that is built for the host may ask of the emulated GPU.

struct Context { int thread, block, blocks, sweep; char* shared; };
struct Lane { unsigned word[6]; };

extern "C" {
extern Context context;  // of the thread that is running
void machine_fail(const char* why);
void machine_block_barrier();
void machine_cluster_arrive();
void machine_cluster_wait();
void machine_pause();
char* machine_remote(char* local, int rank);
const Lane* machine_warp_exchange(Lane mine);  // what each of the warp's 32 threads gave
}
