package org.pytorch.serve

import groovy.transform.CompileStatic
import io.grpc.ForwardingServerCall
import io.grpc.ForwardingServerCallListener
import io.grpc.ServerCall
import java.util.concurrent.CountDownLatch
import java.util.concurrent.Executor
import java.util.concurrent.Executors
import java.util.concurrent.TimeUnit

/**
 * A call that waits for its turn to send its message. gRPC tells no message's size until it has all of it, and
 * TorchServe then copies it several times, so only a few may arrive at once.
 */
@CompileStatic
class GrpcUpload extends ForwardingServerCall.SimpleForwardingServerCall<Object, Object> {
    private static final Executor TURNS = Executors.newFixedThreadPool(3)
    private static final int TURN_SECONDS = 2  // a slow client then goes on, and holds up nobody

    private final CountDownLatch arrived = new CountDownLatch(1)

    GrpcUpload(ServerCall<Object, Object> call) {
        super(call)
    }

    @Override
    void request(int count) {
        ServerCall<Object, Object> call = delegate()
        CountDownLatch done = arrived
        TURNS.execute {
            call.request(count)
            done.await(TURN_SECONDS, TimeUnit.SECONDS)
        }
    }

    ServerCall.Listener<Object> endingTurn(ServerCall.Listener<Object> next) {
        CountDownLatch done = arrived
        new ForwardingServerCallListener.SimpleForwardingServerCallListener<Object>(next) {
            void onHalfClose() {
                next.onHalfClose()
                done.countDown()
            }

            void onCancel() {
                next.onCancel()
                done.countDown()
            }
        }
    }
}
