target_link_libraries(communication_c10d PRIVATE shared_memory drawbar_torch Threads::Threads)
# A thread that waits for a lost rank may outlive the plugin's instance.
target_link_options(communication_c10d PRIVATE LINKER:-z,nodelete)
drawbar_optimize(communication_c10d -O1)
