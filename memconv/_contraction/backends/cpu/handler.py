"""The function that XLA calls, in LLVM's assembly. It follows `xla/ffi/api/c_api.h`, which jaxlib ships.

Its one attribute holds a kernel's key, the number of tasks, and how many bytes of each array start as zeros. It starts
a helper on each other thread of XLA's pool, and joins them. All take tasks from one counter, and whichever finishes the
last task tells XLA, so no thread ever waits for another.
"""

import string

# The places of XLA_FFI_Api's functions, in 8-byte words.
FUNCTIONS = {
    "Error_Create": 6,
    "Error_Destroy": 8,
    "ThreadPool_Schedule": 17,
    "ThreadPool_NumThreads": 18,
    "Future_Create": 19,
    "Future_SetAvailable": 20,
}
_MESSAGE = "memconv has no loops for this program. It runs only in a process that lowered it; jax.export is portable"

_TEMPLATE = r"""
%List = type {i64, ptr, i64, ptr, ptr}                                ; XLA_FFI_Args and XLA_FFI_Rets
%Attrs = type {i64, ptr, i64, ptr, ptr, ptr}
%Frame = type {i64, ptr, ptr, ptr, i32, %List, %List, %Attrs, ptr}
%Buffer = type {i64, ptr, i32, ptr}
%Array = type {i32, i64, ptr}
%Extension = type {i64, i32, ptr, ptr}
%Metadata = type {i64, {i64, ptr, i32, i32}, i32}
%Node = type {i64, ptr, ptr}                                          ; key, function, next
%Job = type {ptr, i64, i64, i64, i64, ptr, ptr, [0 x ptr]}  ; function, tasks, taken, done, users, api, future, arrays

@memconv_finder = global ptr null
@known = internal global [256 x ptr] zeroinitializer
@message = internal constant [$length x i8] c"$message\00"

declare ptr @malloc(i64)
declare void @free(ptr)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)

; Calls a function of XLA_FFI_Api on a structure of `size` bytes, with up to three fields after its header.
; The first is read back.
define internal {ptr, ptr} @api(ptr %api, i64 %word, i64 %size, ptr %a, ptr %b, ptr %c) {
  %args = alloca [5 x ptr]
  store i64 %size, ptr %args
  %at1 = getelementptr ptr, ptr %args, i64 1
  %at2 = getelementptr ptr, ptr %args, i64 2
  %at3 = getelementptr ptr, ptr %args, i64 3
  %at4 = getelementptr ptr, ptr %args, i64 4
  store ptr null, ptr %at1
  store ptr %a, ptr %at2
  store ptr %b, ptr %at3
  store ptr %c, ptr %at4
  %entry = getelementptr ptr, ptr %api, i64 %word
  %function = load ptr, ptr %entry
  %returned = call ptr %function(ptr %args)
  %first = load ptr, ptr %at2
  %half = insertvalue {ptr, ptr} poison, ptr %returned, 0
  %both = insertvalue {ptr, ptr} %half, ptr %first, 1
  ret {ptr, ptr} %both
}

define internal ptr @find(i64 %key) {
start:
  %hash = and i64 %key, 255
  %bucket = getelementptr ptr, ptr @known, i64 %hash
  %head = load atomic ptr, ptr %bucket acquire, align 8
  br label %search
search:
  %node = phi ptr [%head, %start], [%next, %compare]
  %ended = icmp eq ptr %node, null
  br i1 %ended, label %missing, label %compare
compare:
  %fields = load %Node, ptr %node
  %its_key = extractvalue %Node %fields, 0
  %its_function = extractvalue %Node %fields, 1
  %next = extractvalue %Node %fields, 2
  %same = icmp eq i64 %its_key, %key
  br i1 %same, label %end, label %search
missing:
  %finder = load volatile ptr, ptr @memconv_finder
  %closed = icmp eq ptr %finder, null
  br i1 %closed, label %end, label %compile
compile:
  %function = call ptr %finder(i64 %key)
  %failed = icmp eq ptr %function, null
  br i1 %failed, label %end, label %remember
remember:                                          ; A node that loses a race is only looked up again.
  %new = call ptr @malloc(i64 24)
  %with_key = insertvalue %Node poison, i64 %key, 0
  %with_function = insertvalue %Node %with_key, ptr %function, 1
  %with_next = insertvalue %Node %with_function, ptr %head, 2
  store %Node %with_next, ptr %new
  store atomic ptr %new, ptr %bucket release, align 8
  br label %end
end:
  %found = phi ptr [%its_function, %compare], [null, %missing], [null, %compile], [%function, %remember]
  ret ptr %found
}

; Writes the addresses of a list's buffers to `to`, and clears as many bytes of each as `zeros` lists.
define internal void @gather(ptr %list, ptr %to, ptr %zeros) {
start:
  %fields = load %List, ptr %list
  %count = extractvalue %List %fields, 2
  %buffers = extractvalue %List %fields, 4
  br label %each
each:
  %i = phi i64 [0, %start], [%next, %each]
  %from = getelementptr ptr, ptr %buffers, i64 %i
  %buffer = load ptr, ptr %from
  %data_at = getelementptr %Buffer, ptr %buffer, i64 0, i32 3
  %data = load ptr, ptr %data_at
  %slot = getelementptr ptr, ptr %to, i64 %i
  store ptr %data, ptr %slot
  %bytes_at = getelementptr i64, ptr %zeros, i64 %i
  %bytes = load i64, ptr %bytes_at
  call void @llvm.memset.p0.i64(ptr %data, i8 0, i64 %bytes, i1 false)
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %each, label %end
end:
  ret void
}

define internal void @work(ptr %job) {
start:
  %function = load ptr, ptr %job
  %tasks_at = getelementptr %Job, ptr %job, i64 0, i32 1
  %taken = getelementptr %Job, ptr %job, i64 0, i32 2
  %done = getelementptr %Job, ptr %job, i64 0, i32 3
  %users = getelementptr %Job, ptr %job, i64 0, i32 4
  %api_at = getelementptr %Job, ptr %job, i64 0, i32 5
  %future_at = getelementptr %Job, ptr %job, i64 0, i32 6
  %arrays = getelementptr %Job, ptr %job, i64 0, i32 7
  %tasks = load i64, ptr %tasks_at
  br label %take
take:
  %task = atomicrmw add ptr %taken, i64 1 monotonic
  %real = icmp slt i64 %task, %tasks
  br i1 %real, label %run, label %leave
run:
  call void %function(ptr %arrays, i64 %task)
  %before = atomicrmw add ptr %done, i64 1 acq_rel
  %finished = add i64 %before, 1
  %all = icmp eq i64 %finished, %tasks
  br i1 %all, label %tell, label %take
tell:
  %api = load ptr, ptr %api_at
  %future = load ptr, ptr %future_at
  call {ptr, ptr} @api(ptr %api, i64 $Future_SetAvailable, i64 24, ptr %future, ptr null, ptr null)
  br label %leave
leave:
  %were = atomicrmw sub ptr %users, i64 1 acq_rel
  %last = icmp eq i64 %were, 1
  br i1 %last, label %free, label %end
free:
  call void @free(ptr %job)
  br label %end
end:
  ret void
}

define ptr @memconv_handler(ptr %frame) {
start:
  %threads_at = alloca i64
  %fields = load %Frame, ptr %frame
  %extension = extractvalue %Frame %fields, 1
  %extended = icmp ne ptr %extension, null
  br i1 %extended, label %which, label %execute
which:
  %query = load %Extension, ptr %extension
  %type = extractvalue %Extension %query, 1
  %asks = icmp eq i32 %type, 1
  br i1 %asks, label %describe, label %execute
describe:                                          ; API version 0.4, and no traits.
  %metadata = extractvalue %Extension %query, 3
  %version = getelementptr %Metadata, ptr %metadata, i64 0, i32 1
  %traits = getelementptr %Metadata, ptr %metadata, i64 0, i32 2
  store {i64, ptr, i32, i32} {i64 24, ptr null, i32 0, i32 4}, ptr %version
  store i32 0, ptr %traits
  ret ptr null
execute:
  %api = extractvalue %Frame %fields, 2
  %context = extractvalue %Frame %fields, 3
  %attributes = extractvalue %Frame %fields, 7, 5
  %attribute = load ptr, ptr %attributes
  %launch_at = getelementptr %Array, ptr %attribute, i64 0, i32 2
  %launch_data = load ptr, ptr %launch_at
  %launch = load [2 x i64], ptr %launch_data
  %key = extractvalue [2 x i64] %launch, 0
  %tasks = extractvalue [2 x i64] %launch, 1
  %zeros = getelementptr i64, ptr %launch_data, i64 2
  %function = call ptr @find(i64 %key)
  %unknown = icmp eq ptr %function, null
  br i1 %unknown, label %fail, label %count
fail:                                              ; 9 is FAILED_PRECONDITION.
  %new = call {ptr, ptr} @api(ptr %api, i64 $Error_Create, i64 28, ptr @message, ptr inttoptr (i64 9 to ptr), ptr null)
  %failure = extractvalue {ptr, ptr} %new, 0
  ret ptr %failure
count:
  store i64 1, ptr %threads_at
  %asked = call {ptr, ptr} @api(ptr %api, i64 $ThreadPool_NumThreads, i64 32, ptr %context, ptr %threads_at, ptr null)
  %error = extractvalue {ptr, ptr} %asked, 0
  %has_pool = icmp eq ptr %error, null
  br i1 %has_pool, label %prepare, label %alone
alone:
  call {ptr, ptr} @api(ptr %api, i64 $Error_Destroy, i64 24, ptr %error, ptr null, ptr null)
  br label %prepare
prepare:
  %threads = load i64, ptr %threads_at
  %few = icmp slt i64 %tasks, %threads
  %users = select i1 %few, i64 %tasks, i64 %threads
  %created = call {ptr, ptr} @api(ptr %api, i64 $Future_Create, i64 24, ptr null, ptr null, ptr null)
  %future = extractvalue {ptr, ptr} %created, 1
  %future_at = getelementptr %Frame, ptr %frame, i64 0, i32 8
  store ptr %future, ptr %future_at
  %operand_count = extractvalue %Frame %fields, 5, 2
  %result_count = extractvalue %Frame %fields, 6, 2
  %array_count = add i64 %operand_count, %result_count
  %job_end = getelementptr %Job, ptr null, i64 0, i32 7, i64 %array_count
  %size = ptrtoint ptr %job_end to i64
  %job = call ptr @malloc(i64 %size)
  %job1 = insertvalue %Job zeroinitializer, ptr %function, 0
  %job2 = insertvalue %Job %job1, i64 %tasks, 1
  %job3 = insertvalue %Job %job2, i64 %users, 4
  %job4 = insertvalue %Job %job3, ptr %api, 5
  %job5 = insertvalue %Job %job4, ptr %future, 6
  store %Job %job5, ptr %job
  %operands = getelementptr %Frame, ptr %frame, i64 0, i32 5
  %results = getelementptr %Frame, ptr %frame, i64 0, i32 6
  %arrays = getelementptr %Job, ptr %job, i64 0, i32 7
  %later_arrays = getelementptr ptr, ptr %arrays, i64 %operand_count
  %later_zeros = getelementptr i64, ptr %zeros, i64 %operand_count
  call void @gather(ptr %operands, ptr %arrays, ptr %zeros)
  call void @gather(ptr %results, ptr %later_arrays, ptr %later_zeros)
  br label %spread
spread:
  %started = phi i64 [1, %prepare], [%next, %schedule]
  %more = icmp slt i64 %started, %users
  br i1 %more, label %schedule, label %join
schedule:
  call {ptr, ptr} @api(ptr %api, i64 $ThreadPool_Schedule, i64 40, ptr %context, ptr @work, ptr %job)
  %next = add i64 %started, 1
  br label %spread
join:
  call void @work(ptr %job)
  ret ptr null
}
"""
SOURCE = string.Template(_TEMPLATE).substitute(FUNCTIONS, message=_MESSAGE, length=len(_MESSAGE) + 1)
