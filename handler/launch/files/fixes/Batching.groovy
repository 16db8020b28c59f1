package org.pytorch.serve

import groovy.transform.CompileStatic
import org.pytorch.serve.job.Job
import org.pytorch.serve.util.messages.BaseModelRequest
import org.pytorch.serve.util.messages.ModelInferenceRequest
import org.pytorch.serve.util.messages.ModelWorkerResponse
import org.pytorch.serve.util.messages.Predictions
import org.pytorch.serve.wlm.ContinuousBatching
import org.pytorch.serve.wlm.Model
import org.pytorch.serve.wlm.WorkerState
import org.slf4j.Logger
import org.slf4j.LoggerFactory

/**
 * Makes one worker's calls, and hands out its replies. Only that worker's thread touches `callers`.
 *
 * TorchServe's ContinuousBatching waits for jobs under a lock that the model's other workers need, takes a
 * describing job without end, puts bodies of any total size in one call, and forgets its jobs when it stops.
 */
@CompileStatic
class Batching extends ContinuousBatching {
    static final Logger LOG = LoggerFactory.getLogger('radixserve')
    // A call is encoded in one buffer. If that can't be allocated, nobody notices until responseTimeout.
    private static final long CALL_BYTES = 32 << 20

    private final JobQueue queue
    private final Map<String, Caller> callers = new LinkedHashMap<>()

    Batching(Model model) {
        super(model)
        queue = JobQueue.of(model)
    }

    @Override
    BaseModelRequest getRequest(String thread, WorkerState state) {
        if (state != WorkerState.WORKER_MODEL_LOADED) {
            return super.getRequest(thread, state)  // which puts the loading job in `jobs`
        }
        // The worker learns of a disconnect from a call without that request, even from an empty one.
        boolean hasLostSome = forgetThoseWhoLeft()
        if (model.useJobTicket) {
            model.incNumJobTickets()
        }
        long newBytes = 0
        while (callers.size() < model.batchSize && newBytes < CALL_BYTES) {
            Job job = queue.next(callers.isEmpty() && !hasLostSome)
            if (job == null) {
                break
            }
            newBytes += JobQueue.bodyBytes(job)
            job.setScheduled()
            callers.put(job.jobId, JobQueue.callerOf(job))
        }
        def call = new ModelInferenceRequest(model.modelName)
        for (Caller caller : callers.values()) {
            call.addRequest(caller.input())
        }
        call
    }

    @Override
    boolean sendResponse(ModelWorkerResponse response) {
        jobs.clear()
        if (response.code != 200) {
            cutAll(response.code, response.message)
            return true
        }
        for (Predictions piece : response.predictions) {
            Caller caller = callers.get(piece.requestId)
            if (caller != null && !caller.receive(piece)) {
                callers.remove(piece.requestId)
            }
        }
        true
    }

    /** The management API's thread calls this too. The worker's thread always goes on to `cleanJobs`. */
    @Override
    void sendError(BaseModelRequest call, String error, int status) {}

    @Override
    void cleanJobs() {
        jobs.clear()
        cutAll(503, 'the worker has stopped: it failed, or its model was scaled down or unregistered')
    }

    @Override
    void shutdown() {
        queue.refuseAllIfUnserved()
    }

    private boolean forgetThoseWhoLeft() {
        int before = callers.size()
        for (Iterator<Caller> each = callers.values().iterator(); each.hasNext();) {
            if (each.next().hasLeft()) {
                each.remove()
            }
        }
        callers.size() < before
    }

    private void cutAll(int status, String message) {
        for (Caller caller : callers.values()) {
            LOG.warn('request id={} end=worker_stopped', caller.job.jobId)
            caller.cut(status, message)
        }
        MetricFamily.count('radixserve_cut_requests_total', model, callers.size())
        MetricFamily.count('radixserve_failed_requests_total', model, callers.size())
        callers.clear()
    }
}
