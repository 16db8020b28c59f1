package org.pytorch.serve

import groovy.transform.CompileStatic
import java.util.concurrent.LinkedBlockingDeque
import java.util.concurrent.atomic.AtomicLong
import org.pytorch.serve.job.GRPCJob
import org.pytorch.serve.job.Job
import org.pytorch.serve.job.RestJob
import org.pytorch.serve.util.messages.InputParameter
import org.pytorch.serve.util.messages.WorkerCommands
import org.pytorch.serve.wlm.Model

/** A model's requests that no worker has taken yet. TorchServe bounds only their number. */
@CompileStatic
class JobQueue extends LinkedBlockingDeque<Job> {
    private static final AtomicLong BYTES = new AtomicLong()  // of all models, which share the heap

    private final Model model

    private JobQueue(Model model, int capacity) {
        super(capacity)
        this.model = model
    }

    /** Takes the place of the model's own queue, which is empty until it has a worker. */
    static synchronized JobQueue of(Model model) {
        def queues = (Map<String, LinkedBlockingDeque<Job>>) Caller.privateField(Model, 'jobsDb').get(model)
        if (!(queues.get(Model.DEFAULT_DATA_QUEUE) instanceof JobQueue)) {
            queues.put(Model.DEFAULT_DATA_QUEUE, new JobQueue(model, model.jobQueueRemainingCapacity))
        }
        (JobQueue) queues.get(Model.DEFAULT_DATA_QUEUE)
    }

    static Caller callerOf(Job job) {
        if (job.cmd == WorkerCommands.DESCRIBE || job.cmd == WorkerCommands.OIPPREDICT) {
            return new Caller(job, 'describe')
        }
        job instanceof RestJob ? new RestCaller(job) : new GrpcCaller(job)
    }

    static long bodyBytes(Job job) {
        long total = 0
        for (InputParameter parameter : job.payload.parameters) {
            total += parameter.value.length
        }
        total
    }

    /** Always true: a job that is refused gets its error here, since TorchServe's would name no cause. */
    @Override
    boolean offer(Job job) {
        if (job.cmd == WorkerCommands.STREAMPREDICT2 || job.cmd == WorkerCommands.OIPPREDICT) {
            callerOf(job).cut(501, 'of the gRPC calls, this model takes Predictions and StreamPredictions')
            return true
        }
        if (job instanceof GRPCJob && job.cmd != WorkerCommands.DESCRIBE) {
            GrpcCaller.adopt(job)
        }
        long size = bodyBytes(job)
        if (Uploads.isTooMuch(size, BYTES.addAndGet(size))) {
            refuse(job, Uploads.REFUSAL)
        } else if (!offerLast(job)) {
            refuse(job, "the model's job queue is full: try again shortly")
        }
        refuseAllIfUnserved()
        true
    }

    Job next(boolean waits) {
        Job job = waits ? takeFirst() : pollFirst()
        if (job != null) {
            BYTES.addAndGet(-bodyBytes(job))
        }
        job
    }

    void refuseAllIfUnserved() {
        Job job
        while (model.minWorkers == 0 && (job = pollFirst()) != null) {
            refuse(job, 'the model was unregistered, or scaled down to no worker')
        }
    }

    private static void refuse(Job job, String message) {
        BYTES.addAndGet(-bodyBytes(job))
        callerOf(job).cut(503, message)
    }
}
