package org.pytorch.serve

import groovy.transform.CompileStatic
import java.lang.management.BufferPoolMXBean
import java.lang.management.ManagementFactory
import java.lang.reflect.Field
import java.util.concurrent.TimeUnit
import org.pytorch.serve.job.Job
import org.pytorch.serve.util.messages.InputParameter
import org.pytorch.serve.util.messages.Predictions
import org.pytorch.serve.util.messages.RequestInput

/**
 * Whoever waits for a job's reply: by itself, the management API's `customized=true`.
 * handler/torchserve/callers.py is the other end of the headers and statuses here.
 */
@CompileStatic
class Caller {
    static final int STUCK_SECONDS = 60
    private static final int NOTHING_YET = 102
    private static final BufferPoolMXBean SOCKET_BUFFERS =
        ManagementFactory.getPlatformMXBeans(BufferPoolMXBean).find { it.name == 'direct' }

    final Job job
    private long lastReadyTime = System.nanoTime()
    private boolean wasBlocked, isBroken

    Caller(Job job, String kind) {
        this.job = job
        job.payload.updateHeaders('radixserve-caller', kind)
    }

    static Field privateField(Class<?> owner, String name) {
        Field field = owner.getDeclaredField(name)
        field.accessible = true
        field
    }

    /** What the next call says of this request. */
    RequestInput input() {
        job.payload.updateHeaders('radixserve-blocked', wasBlocked ? '1' : '0')
        job.payload
    }

    /** Also hangs up on a client that has stopped reading: sooner, if memory is short. */
    boolean hasLeft() {
        if (isBroken || isGone()) {
            return true
        }
        wasBlocked = isBlocked()
        if (!wasBlocked) {
            lastReadyTime = System.nanoTime()
            return false
        }
        long seconds = TimeUnit.NANOSECONDS.toSeconds(System.nanoTime() - lastReadyTime)
        // The JVM allows as much for socket buffers as for its heap.
        boolean isMemoryShort = SOCKET_BUFFERS.memoryUsed > Runtime.runtime.maxMemory() * 0.6d
        boolean isStuck = seconds >= (isMemoryShort ? 1 : STUCK_SECONDS)
        if (isStuck) {
            dropStuck()
        }
        isStuck
    }

    /** False once the reply has ended. */
    boolean receive(Predictions piece) {
        job.payload.cachedInBackend = true
        job.payload.parameters = Collections.<InputParameter> emptyList()
        if (piece.statusCode == NOTHING_YET) {
            return true
        }
        if (piece.headers.containsKey('radixserve-drop')) {
            dropStuck()
            return false
        }
        boolean hasMore = piece.headers.get(RequestInput.TS_STREAM_NEXT) == 'true'
        try {
            send(piece, hasMore)
        } catch (RuntimeException error) {  // it would end the worker, and everyone's replies
            if (!isGone()) {
                Batching.LOG.error('A reply could not be sent', error)
                cut(500, 'the reply could not be sent')
            }
            isBroken = true
        }
        hasMore
    }

    /** Ends the reply with an error that didn't come from the handler. */
    void cut(int status, String message) {
        try {
            fail(status, message)
        } catch (RuntimeException error) {  // gRPC throws if the client has just cancelled
            Batching.LOG.debug('An error could not be sent', error)
        }
    }

    protected void dropStuck() {
        Batching.LOG.warn('Dropped the client of request {}, which has stopped reading', job.jobId)
        hangUp()
    }

    protected boolean isGone() { false }

    protected boolean isBlocked() { false }

    protected void hangUp() {
        cut(429, 'the client has stopped reading')
    }

    protected void send(Predictions piece, boolean hasMore) {
        job.response(piece.resp, piece.contentType, piece.statusCode, piece.reasonPhrase, piece.headers)
    }

    protected void fail(int status, String message) {
        job.sendError(status, message)
    }
}
