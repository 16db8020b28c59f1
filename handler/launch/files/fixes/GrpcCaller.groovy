package org.pytorch.serve

import com.google.protobuf.ByteString
import groovy.transform.CompileStatic
import io.grpc.Context
import io.grpc.Contexts
import io.grpc.Metadata
import io.grpc.ServerCall
import io.grpc.ServerCallHandler
import io.grpc.Status
import io.grpc.stub.ServerCallStreamObserver
import java.lang.reflect.Field
import java.util.logging.Level
import java.util.logging.Logger
import org.pytorch.serve.grpc.inference.PredictionResponse
import org.pytorch.serve.job.GRPCJob
import org.pytorch.serve.job.Job
import org.pytorch.serve.util.GRPCUtils
import org.pytorch.serve.util.messages.Predictions
import org.pytorch.serve.util.messages.WorkerCommands

/**
 * TorchServe's GRPCJob says that it is open only once it is cancelled, ignores a reply's status, throws on a
 * stream of one message, and passes on no metadata.
 */
@CompileStatic
class GrpcCaller extends Caller {
    private static final Field OBSERVER = privateField(GRPCJob, 'predictionResponseObserver')
    private static final Metadata.Key<String> KEY_HEADER =
        Metadata.Key.of('authorization', Metadata.ASCII_STRING_MARSHALLER)
    private static final Context.Key<String> KEY = Context.<String> key('authorization')
    // It warns, with a stack trace, whenever a client cancels before it has read everything.
    private static final Logger STREAM_LOG =
        Logger.getLogger('io.grpc.netty.shaded.io.grpc.netty.NettyServerHandler').tap { level = Level.SEVERE }

    private final ServerCallStreamObserver<PredictionResponse> observer

    GrpcCaller(Job job) {
        super(job, job.cmd == WorkerCommands.PREDICT ? 'grpc' : 'grpc-stream')
        observer = (ServerCallStreamObserver<PredictionResponse>) OBSERVER.get(job)
    }

    static ServerCall.Listener startCall(ServerCallHandler next, ServerCall call, Metadata headers) {
        Context withKey = Context.current().withValue(KEY, headers.get(KEY_HEADER))
        if (!call.methodDescriptor.fullMethodName.endsWith('Predictions')) {
            return Contexts.interceptCall(withKey, call, headers, next)
        }
        GrpcUpload upload = new GrpcUpload(call)
        upload.endingTurn(Contexts.interceptCall(withKey, upload, headers, next))
    }

    /** Only the thread that made the job can do this. */
    static void adopt(Job job) {
        // TorchServe's handler closes the call, which makes a reply that is being written throw.
        ((ServerCallStreamObserver) OBSERVER.get(job)).setOnCancelHandler {}
        if (KEY.get() != null) {
            job.payload.updateHeaders(KEY_HEADER.name(), KEY.get())
        }
    }

    @Override
    protected boolean isGone() { observer.isCancelled() }

    @Override
    protected boolean isBlocked() { !observer.isReady() }

    @Override
    protected void send(Predictions piece, boolean hasMore) {
        if (piece.resp.length > 0) {
            observer.onNext(PredictionResponse.newBuilder().setPrediction(ByteString.copyFrom(piece.resp)).build())
        }
        if (piece.statusCode >= 400) {
            fail(piece.statusCode, piece.headers.get('radixserve-error'))
        } else if (!hasMore) {
            observer.onCompleted()
        }
    }

    @Override
    protected void fail(int status, String message) {
        Status code = status == 408 ? Status.DEADLINE_EXCEEDED : GRPCUtils.getGRPCStatusCode(status)
        observer.onError(code.withDescription(message).asRuntimeException())
    }
}
